# docs/operations/monitoring.md explains each alert, and tests/alerts.yaml tests it.
#
# A counter appears with its first count, which increase() cannot see. Where one count matters, `unless … offset` does.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {name: flagship, namespace: flagship-system}
spec:
  groups:
    - name: flagship-daemon
      rules:
        - alert: FlagshipDown
          expr: absent(up{job="flagship"} == 1)
          for: 5m
          labels: {severity: critical}
          annotations: {summary: "No replica of flagship can be scraped."}
        - alert: FlagshipReplicaDown
          expr: max by (pod) (up{job="flagship"}) == 0
          for: 15m
          labels: {severity: warning}
          annotations: {summary: "Replica {{ $labels.pod }} cannot be scraped."}
        - alert: FlagshipNoLeader
          expr: max(flagship_leader) == 0
          for: 5m
          labels: {severity: critical}
          annotations: {summary: "No replica holds the Lease, so nothing is renewed or reconciled."}
        - alert: FlagshipModuleFailing
          # A module that keeps failing is up for a moment after each restart.
          expr: >-
            max by (pod, module) (increase(flagship_module_restarts_total[5m])) > 0
            or max by (pod, module) (flagship_module_up) == 0
          for: 10m
          labels: {severity: warning}
          annotations: {summary: "{{ $labels.module }} keeps failing on {{ $labels.pod }}."}
        - alert: FlagshipCertificateExpiring
          expr: min by (listener) (flagship_tls_certificate_expiry_timestamp_seconds) - time() < 7 * 86400
          for: 15m
          labels: {severity: warning}
          annotations: {summary: "The {{ $labels.listener }}'s certificate has less than a week left."}
        - alert: FlagshipCertificateReloadFailed
          expr: >-
            max by (listener) (
              increase(flagship_tls_reload_failures_total[1h]) > 0
              or (flagship_tls_reload_failures_total unless flagship_tls_reload_failures_total offset 1h)
            )
          labels: {severity: info}
          annotations: {summary: "The {{ $labels.listener }}'s certificate files could not be used."}

    - name: flagship-members
      rules:
        - alert: FlagshipMemberDown
          expr: min by (member) (flagship_member_up) == 0
          for: 5m
          labels: {severity: warning}
          annotations: {summary: "Member {{ $labels.member }} is not ready."}
        - alert: FlagshipMemberCredentialExpiring
          # The notice follows the credential's lifetime, so a short one that is renewed in time is never near its end.
          expr: >-
            min by (member) (flagship_member_credential_expiry_timestamp_seconds) - time()
            < max by (member) (flagship_member_credential_notice_seconds)
          for: 2m
          labels: {severity: warning}
          annotations: {summary: "The credential for {{ $labels.member }} is running out."}

    - name: flagship-proxy
      rules:
        - alert: FlagshipProxyFailing
          # `failed` includes the members' own 404s and 409s, hence the high bar.
          expr: >-
            sum(rate(flagship_proxy_requests_total{outcome="failed"}[5m]))
              / sum(rate(flagship_proxy_requests_total[5m])) > 0.5
            and sum(rate(flagship_proxy_requests_total[5m])) > 0.1
          for: 15m
          labels: {severity: warning}
          annotations: {summary: "{{ $value | humanizePercentage }} of the proxy's requests fail."}
        - alert: FlagshipPartialAnswers
          expr: >-
            sum(rate(flagship_proxy_requests_total{outcome="partial"}[5m]))
              / sum(rate(flagship_proxy_requests_total{scope="view"}[5m])) > 0.1
          for: 15m
          labels: {severity: warning}
          annotations: {summary: "{{ $value | humanizePercentage }} of merged answers leave a member out."}

    - name: flagship-argocd
      rules:
        - alert: FlagshipAgentDisconnected
          # The series goes with the stream, and comes back on whichever replica the agent reaches next.
          expr: >-
            max by (agent) (max_over_time(flagship_principal_agent_connected[1d]))
            unless max by (agent) (flagship_principal_agent_connected)
          for: 10m
          labels: {severity: warning}
          annotations: {summary: "Agent {{ $labels.agent }} is connected to no replica."}
        - alert: FlagshipEventsRefused
          expr: >-
            max by (reason) (
              increase(flagship_argocd_events_refused_total[1h]) > 0
              or (flagship_argocd_events_refused_total unless flagship_argocd_events_refused_total offset 1h)
            )
          labels: {severity: info}
          annotations: {summary: "Argo CD events were refused as {{ $labels.reason }}."}
        - alert: FlagshipOrphanedApplications
          expr: max by (agent) (flagship_principal_orphaned_applications) > 0
          for: 1h
          labels: {severity: info}
          annotations: {summary: "{{ $labels.agent }} has Applications that the hub does not send it."}

    - name: flagship-credentials
      rules:
        - alert: FlagshipTokenExpired
          # The shortest token lasts ten minutes, and is renewed with at least 96 s left.
          expr: max by (namespace, secret) (flagship_token_expiry_timestamp_seconds) - time() < 60
          for: 1m
          labels: {severity: critical}
          annotations: {summary: "The token in {{ $labels.namespace }}/{{ $labels.secret }} has run out."}
        - alert: FlagshipTokenRenewalFailing
          expr: sum by (reason) (increase(flagship_token_failures_total[15m])) > 0
          for: 20m
          labels: {severity: warning}
          annotations: {summary: "Tokens keep failing with {{ $labels.reason }}."}
        - alert: FlagshipShootTokenExpiring
          expr: max by (namespace) (flagship_gardener_token_expiry_timestamp_seconds) - time() < 1800
          for: 5m
          labels: {severity: warning}
          annotations: {summary: "The token for {{ $labels.namespace }} has less than 30 minutes left."}
        - alert: FlagshipPullSecretExpiring
          # v1beta1 refreshes with 30 minutes left.
          expr: max by (cluster, namespace, secret) (flagship_acr_token_expiry_timestamp_seconds) - time() < 1200
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: "Pull secret {{ $labels.namespace }}/{{ $labels.secret }} on {{ $labels.cluster }} is running out."
        - alert: FlagshipKubeletRequestPending
          expr: time() - min by (cluster) (flagship_csr_oldest_pending_timestamp_seconds) > 900
          for: 5m
          labels: {severity: warning}
          annotations: {summary: "A kubelet of {{ $labels.cluster }} is still waiting for its serving certificate."}
