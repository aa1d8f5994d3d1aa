# Both on port 443 of a Gateway, told apart by name. Client certificates need TLS to end at flagship.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [routes.yaml]
