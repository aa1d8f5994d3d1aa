# For agents. List the component argocd after it to sync Argo CD as well.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [rbac.yaml, service.yaml]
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
                  - {name: FLAGSHIP_PRINCIPAL__ENABLED, value: "true"}
                  - {name: FLAGSHIP_PRINCIPAL__ARGOCD_ENABLED, value: "false"}
                ports:
                  - {name: principal, containerPort: 8443}
                  - {name: peers, containerPort: 8444}
