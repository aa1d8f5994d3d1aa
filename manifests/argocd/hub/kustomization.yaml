# Makes Argo CD's install.yaml the hub's: it shows the agents' Applications, and reconciles none.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
components: [../redis-access]
resources: [rbac.yaml]
patches:
  - target: {labelSelector: "app.kubernetes.io/component in (application-controller)"}
    patch: "{$patch: delete, apiVersion: v1, kind: Any, metadata: {name: any}}"
  - patch: |
      apiVersion: v1
      kind: ConfigMap
      metadata: {name: argocd-cmd-params-cm}
      data:
        # Each project's sourceNamespaces still say which namespaces may use it.
        application.namespaces: "*"
        redis.server: flagship-live-view.flagship-system.svc:6379
