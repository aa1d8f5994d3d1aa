# Needs the component principal. Any agent that can prove a name becomes a member; see docs/modules/argocd.md.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [rbac.yaml]
patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: flagship, namespace: flagship-system}
      spec:
        template:
          spec:
            containers:
              - name: flagship
                env:
                  - {name: FLAGSHIP_PRINCIPAL__SELF_REGISTRATION__ENABLED, value: "true"}
