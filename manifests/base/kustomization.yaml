apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [crds.yaml, rbac.yaml, roles.yaml, deployment.yaml, service.yaml]
configMapGenerator:
  # Not `flagship`: kustomize would rename that in the roles' resourceNames too.
  - name: flagship-config
    namespace: flagship-system
    files: [hub.yaml]
