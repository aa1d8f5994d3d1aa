apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [crds.yaml, rbac.yaml, roles.yaml, deployment.yaml, service.yaml]
configMapGenerator:
  - name: flagship
    namespace: flagship-system
    files: [hub.yaml]
