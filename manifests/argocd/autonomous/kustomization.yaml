# Makes Argo CD's install.yaml an autonomous member's: as a managed one's, with ApplicationSets and its own project.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
components: [../redis-access]
resources: [project.yaml]
patches:
  - target: {labelSelector: "app.kubernetes.io/component in (server, dex-server, notifications-controller)"}
    patch: "{$patch: delete, apiVersion: v1, kind: Any, metadata: {name: any}}"
