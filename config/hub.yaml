# A config for `flagship serve --config hub.yaml`. Every key is optional, and the values shown are the defaults.
# docs/reference/configuration.md has the rest.

hub:
  # Without this: the pod's own credentials, else the usual kubeconfig.
  # kubeconfig: /etc/flagship/hub.kubeconfig
  # Holds members' Secrets, the daemon's CAs and its Lease.
  namespace: flagship-system

# /metrics, /healthz and /readyz. Keep it off public Services.
admin:
  listen: "0.0.0.0:8080"

log:
  level: info
  format: text # or json

proxy:
  enabled: true
  listen: "0.0.0.0:9443"
  # Where users reach it. The name goes into its certificate.
  # public_url: https://fleet.example:9443
  # How long a merged request waits for a member to start answering.
  member_timeout: 5s
  tls:
    # Further names for certificates from the daemon's own CA.
    names: []
    # Or bring your own. The files are read again when they change.
    # cert_file: /etc/flagship/tls/tls.crt
    # key_file: /etc/flagship/tls/tls.key
  auth:
    # How long the hub's answers about callers are reused, and how much longer while the hub is down.
    cache_ttl: 10s
    grace_period: 0s
    # Issuers whose tokens the proxy verifies itself, as a Kubernetes AuthenticationConfiguration.
    # authentication_config: /etc/flagship/authentication.yaml

# AccessGrants, and members' admins that follow the hub's. See docs/modules/access.md.
access:
  enabled: false

# Agents dial this, to tunnel and to sync Argo CD. See docs/modules/tunnel.md and docs/modules/argocd.md.
principal:
  enabled: false
  listen: "0.0.0.0:8443"
  # public_url: https://fleet.example:8443
  argocd_enabled: true
  argocd_namespace: argocd
  auth:
    method: mtls # or userpass, with userpass_file; or header
  tls:
    # client_ca_file: /etc/flagship/agents-ca.crt
