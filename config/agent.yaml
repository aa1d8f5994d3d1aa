# A config for `flagship agent --config agent.yaml`. docs/configuration.md has every key.

# Without this: the pod's own credentials, else the usual kubeconfig.
# kubeconfig: /etc/flagship/member.kubeconfig

principal:
  url: https://hub.example:8443
  # Without this, the system's roots are trusted.
  # ca_file: /etc/flagship/ca.crt

# One of these, as the principal's auth.method says. With neither, a proxy on the way must set the identity header.
auth:
  # userpass_file: /etc/flagship/userpass   # NAME:PASSWORD
  # cert_file: /etc/flagship/tls.crt
  # key_file: /etc/flagship/tls.key

argocd:
  mode: managed # or autonomous; it must be what the MemberCluster says
  namespace: argocd

admin:
  listen: "0.0.0.0:8080"
