# promtool's tests of the alerts. scripts/check-packaging.sh runs them beside rules.yaml, the PrometheusRule's spec.
#
# Samples are a minute apart unless a test says otherwise, and time() starts at 0.
rule_files: [rules.yaml]
evaluation_interval: 1m
tests:
  - name: one replica is lost, and then the other
    interval: 1m
    input_series:
      - {series: 'up{job="flagship", pod="a"}', values: 0x40}
      - {series: 'up{job="flagship", pod="b"}', values: 1x20 stale}
      - {series: 'up{job="other", pod="c"}', values: 1x40}
    alert_rule_test:
      - {alertname: FlagshipReplicaDown, eval_time: 14m}
      - alertname: FlagshipReplicaDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, pod: a}
            exp_annotations: {summary: "Replica a cannot be scraped."}
      - {alertname: FlagshipDown, eval_time: 25m}
      - alertname: FlagshipDown
        eval_time: 27m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "No replica of flagship can be scraped."}

  - name: a handover is quiet, and a vacancy is not
    interval: 1m
    input_series:
      - {series: 'flagship_leader{pod="a"}', values: 1x4 0x25}
      - {series: 'flagship_leader{pod="b"}', values: 0x5 1x9 0x14}
    alert_rule_test:
      - {alertname: FlagshipNoLeader, eval_time: 5m}
      - {alertname: FlagshipNoLeader, eval_time: 15m}
      - alertname: FlagshipNoLeader
        eval_time: 22m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "No replica holds the Lease, so nothing is renewed or reconciled."}

  - name: a module that flaps or stays down is failing, and one restart is not
    interval: 1m
    input_series:
      - {series: 'flagship_module_up{pod="a", module="gardener"}', values: 1x20}
      - {series: 'flagship_module_restarts_total{pod="a", module="gardener"}', values: 0+2x20}
      - {series: 'flagship_module_up{pod="a", module="principal"}', values: 0x20}
      - {series: 'flagship_module_up{pod="a", module="proxy"}', values: 1 0 1x18}
      - {series: 'flagship_module_restarts_total{pod="a", module="proxy"}', values: 0 1x19}
    alert_rule_test:
      - alertname: FlagshipModuleFailing
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, pod: a, module: gardener}
            exp_annotations: {summary: "gardener keeps failing on a."}
          - exp_labels: {severity: warning, pod: a, module: principal}
            exp_annotations: {summary: "principal keeps failing on a."}

  - name: one replica's old certificate is enough
    interval: 1m
    input_series:
      - {series: 'flagship_tls_certificate_expiry_timestamp_seconds{pod="a", listener="proxy"}', values: 500000x20}
      - {series: 'flagship_tls_certificate_expiry_timestamp_seconds{pod="b", listener="proxy"}', values: 2000000x20}
      - {series: 'flagship_tls_certificate_expiry_timestamp_seconds{pod="a", listener="principal"}', values: 700000x20}
    alert_rule_test:
      - alertname: FlagshipCertificateExpiring
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, listener: proxy}
            exp_annotations: {summary: "The proxy's certificate has less than a week left."}

  - name: a counter's first count is noticed, as are later ones, each for an hour
    interval: 1m
    input_series:
      - {series: 'flagship_tls_reload_failures_total{listener="proxy"}', values: _x10 1x80 2x20}
      - {series: 'flagship_argocd_events_refused_total{reason="oversized"}', values: _x10 1x80 2x20}
    alert_rule_test:
      - alertname: FlagshipCertificateReloadFailed
        eval_time: 11m
        exp_alerts: &reload
          - exp_labels: {severity: info, listener: proxy}
            exp_annotations: {summary: "The proxy's certificate files could not be used."}
      - {alertname: FlagshipCertificateReloadFailed, eval_time: 80m}
      - {alertname: FlagshipCertificateReloadFailed, eval_time: 100m, exp_alerts: *reload}
      - alertname: FlagshipEventsRefused
        eval_time: 11m
        exp_alerts: &refused
          - exp_labels: {severity: info, reason: oversized}
            exp_annotations: {summary: "Argo CD events were refused as oversized."}
      - {alertname: FlagshipEventsRefused, eval_time: 80m}
      - {alertname: FlagshipEventsRefused, eval_time: 100m, exp_alerts: *refused}

  - name: a member that one replica cannot reach is down, and a blip is not
    interval: 1m
    input_series:
      - {series: 'flagship_member_up{pod="a", member="east"}', values: 0x10}
      - {series: 'flagship_member_up{pod="b", member="east"}', values: 1x10}
      - {series: 'flagship_member_up{pod="a", member="west"}', values: 1x7 0x2}
    alert_rule_test:
      - alertname: FlagshipMemberDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, member: east}
            exp_annotations: {summary: "Member east is not ready."}

  - name: a short credential is quiet for as long as it is renewed
    interval: 1m
    input_series:
      - {series: 'flagship_member_credential_expiry_timestamp_seconds{member="long"}', values: 2000000x90}
      - {series: 'flagship_member_credential_expiry_timestamp_seconds{member="fixed"}', values: 200000x90}
      - {series: 'flagship_member_credential_expiry_timestamp_seconds{member="short"}', values: 3600x14 4500x75}
      - {series: 'flagship_member_credential_notice_seconds{member="long"}', values: 604800x90}
      - {series: 'flagship_member_credential_notice_seconds{member="fixed"}', values: 604800x90}
      - {series: 'flagship_member_credential_notice_seconds{member="short"}', values: 1800x90}
    alert_rule_test:
      - alertname: FlagshipMemberCredentialExpiring
        eval_time: 30m
        exp_alerts:
          - &fixed
            exp_labels: {severity: warning, member: fixed}
            exp_annotations: {summary: "The credential for fixed is running out."}
      - alertname: FlagshipMemberCredentialExpiring
        eval_time: 50m
        exp_alerts:
          - *fixed
          - exp_labels: {severity: warning, member: short}
            exp_annotations: {summary: "The credential for short is running out."}

  - name: failures count only when they are most of some real traffic
    interval: 1m
    input_series:
      - {series: 'flagship_proxy_requests_total{outcome="ok"}', values: 0x30 0+60x30 1800+60x30}
      - {series: 'flagship_proxy_requests_total{outcome="failed"}', values: 0+1x30 30+20x30 630+180x30}
    alert_rule_test:
      - {alertname: FlagshipProxyFailing, eval_time: 30m}
      - {alertname: FlagshipProxyFailing, eval_time: 60m}
      - alertname: FlagshipProxyFailing
        eval_time: 90m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "75% of the proxy's requests fail."}

  - name: partial answers are a share of the views' traffic alone
    interval: 1m
    input_series:
      - {series: 'flagship_proxy_requests_total{scope="member", outcome="ok"}', values: 0+6000x60}
      - {series: 'flagship_proxy_requests_total{scope="view", outcome="ok"}', values: 0+60x60}
      - {series: 'flagship_proxy_requests_total{scope="view", outcome="partial"}', values: 0+1x30 30+60x30}
    alert_rule_test:
      - {alertname: FlagshipPartialAnswers, eval_time: 30m}
      - alertname: FlagshipPartialAnswers
        eval_time: 60m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "50% of merged answers leave a member out."}

  - name: an agent that moves to another replica is still connected
    interval: 1m
    input_series:
      - {series: 'flagship_principal_agent_connected{pod="a", agent="east"}', values: 1x5 stale}
      - {series: 'flagship_principal_agent_connected{pod="a", agent="west"}', values: 1x5 stale}
      - {series: 'flagship_principal_agent_connected{pod="b", agent="west"}', values: _x8 1x20}
    alert_rule_test:
      - {alertname: FlagshipAgentDisconnected, eval_time: 15m}
      - alertname: FlagshipAgentDisconnected
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, agent: east}
            exp_annotations: {summary: "Agent east is connected to no replica."}

  - name: orphans are reported after an hour
    interval: 1m
    input_series:
      - {series: 'flagship_principal_orphaned_applications{agent="east"}', values: 2x70}
      - {series: 'flagship_principal_orphaned_applications{agent="west"}', values: 0x70}
    alert_rule_test:
      - {alertname: FlagshipOrphanedApplications, eval_time: 50m}
      - alertname: FlagshipOrphanedApplications
        eval_time: 70m
        exp_alerts:
          - exp_labels: {severity: info, agent: east}
            exp_annotations: {summary: "east has Applications that the hub does not send it."}

  - name: the shortest token is quiet while it is renewed
    interval: 1m
    input_series:
      - {series: 'flagship_token_expiry_timestamp_seconds{namespace="shop", secret="ci"}', values: 600x8 1104x20}
    alert_rule_test:
      - {alertname: FlagshipTokenExpired, eval_time: 9m}
      - {alertname: FlagshipTokenExpired, eval_time: 17m}
      - alertname: FlagshipTokenExpired
        eval_time: 19m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: shop, secret: ci}
            exp_annotations: {summary: "The token in shop/ci has run out."}

  - name: renewals that keep failing are reported, and one failure is not
    interval: 1m
    input_series:
      - {series: 'flagship_token_failures_total{reason="RenewalFailed"}', values: 1+1x30}
      - {series: 'flagship_token_failures_total{reason="Other"}', values: 1 2x29}
    alert_rule_test:
      - alertname: FlagshipTokenRenewalFailing
        eval_time: 22m
        exp_alerts:
          - exp_labels: {severity: warning, reason: RenewalFailed}
            exp_annotations: {summary: "Tokens keep failing with RenewalFailed."}

  - name: a shoot's token runs low
    interval: 1m
    input_series:
      - {series: 'flagship_gardener_token_expiry_timestamp_seconds{namespace="shoot--a--web"}', values: 3600x40}
    alert_rule_test:
      - {alertname: FlagshipShootTokenExpiring, eval_time: 30m}
      - alertname: FlagshipShootTokenExpiring
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: shoot--a--web}
            exp_annotations: {summary: "The token for shoot--a--web has less than 30 minutes left."}

  - name: a pull secret is reported only once its refresh is overdue
    interval: 1m
    input_series:
      - series: 'flagship_acr_token_expiry_timestamp_seconds{cluster="east", namespace="shop", secret="pull"}'
        values: 3600x50
    alert_rule_test:
      - {alertname: FlagshipPullSecretExpiring, eval_time: 40m}
      - alertname: FlagshipPullSecretExpiring
        eval_time: 50m
        exp_alerts:
          - exp_labels: {severity: critical, cluster: east, namespace: shop, secret: pull}
            exp_annotations: {summary: "Pull secret shop/pull on east is running out."}

  - name: a request that stays pending is reported, and a stream of new ones is not
    interval: 1m
    input_series:
      - {series: 'flagship_csr_oldest_pending_timestamp_seconds{cluster="east"}', values: 0x30}
      - {series: 'flagship_csr_oldest_pending_timestamp_seconds{cluster="west"}', values: 0+60x30}
    alert_rule_test:
      - {alertname: FlagshipKubeletRequestPending, eval_time: 15m}
      - alertname: FlagshipKubeletRequestPending
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, cluster: east}
            exp_annotations: {summary: "A kubelet of east is still waiting for its serving certificate."}
