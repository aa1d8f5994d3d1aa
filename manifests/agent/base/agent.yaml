# Replace this file from your own kustomization.
principal:
  url: https://hub.example:8443
  # ca_fingerprint: sha256:...
auth:
  enrolment: {token_file: /etc/flagship/token}
# The components turn these on.
argocd: {enabled: false, live_view: false}
