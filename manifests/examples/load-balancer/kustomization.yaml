# One outside address for users (9443) and agents (8443). Needs the component principal.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [service.yaml]
