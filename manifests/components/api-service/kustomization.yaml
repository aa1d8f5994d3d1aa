# Serves the proxy under the hub's own address.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [api-service.yaml]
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
                  - {name: FLAGSHIP_PROXY__API_SERVICE, value: "true"}
