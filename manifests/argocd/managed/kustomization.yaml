# Makes Argo CD's install.yaml a managed member's: only the application controller, the repo server and Redis.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
components: [../redis-access]
patches:
  - target: {labelSelector: "app.kubernetes.io/component in (server, dex-server, notifications-controller, applicationset-controller)"}
    patch: "{$patch: delete, apiVersion: v1, kind: Any, metadata: {name: any}}"
