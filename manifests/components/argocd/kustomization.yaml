# Needs the component principal before it, and Argo CD in the namespace argocd.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [rbac.yaml, network-policy.yaml]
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
                  - {name: FLAGSHIP_PRINCIPAL__ARGOCD_ENABLED, value: "true"}
                  # Argo CD asks a cluster for its version and kinds before it accepts an Application.
                  - {name: FLAGSHIP_PRINCIPAL__RESOURCE_PROXY__LISTEN, value: "0.0.0.0:9090"}
                ports:
                  - {name: resources, containerPort: 9090}
  - patch: |
      apiVersion: v1
      kind: Service
      metadata: {name: flagship, namespace: flagship-system}
      spec:
        ports:
          - {name: resources, port: 9090, targetPort: resources}
