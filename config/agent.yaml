# A config for `flagship agent --config agent.yaml`. docs/reference/configuration.md has every key.

# Without this: the pod's own credentials, else the usual kubeconfig.
# kubeconfig: /etc/flagship/member.kubeconfig

principal:
  url: https://hub.example:8443
  # Without this, the system's roots are trusted.
  # ca_file: /etc/flagship/ca.crt

# One of these. With none, a proxy on the way must set the identity header.
auth:
  # enrolment: {token_file: /etc/flagship/token}   # from `flagship join --agent`
  # userpass_file: /etc/flagship/userpass   # NAME:PASSWORD
  # cert_file: /etc/flagship/tls.crt
  # key_file: /etc/flagship/tls.key

argocd:
  mode: managed # or autonomous; it must be what the MemberCluster says
  namespace: argocd

# Lets the hub reach this cluster's API server, with this agent's rights.
tunnel:
  enabled: false

admin:
  listen: "0.0.0.0:8080"
