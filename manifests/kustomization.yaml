# The proxy alone. docs/guides/install.md adds modules and your own config.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [base]
