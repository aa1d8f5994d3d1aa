# The CRDs have msi-acrpull's names, and replace its own.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [crds.yaml, policies.yaml, rbac.yaml]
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
                  - {name: FLAGSHIP_ACR_PULL__ENABLED, value: "true"}
