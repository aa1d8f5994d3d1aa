# Needs the component argocd. Your config must set principal.redis; see docs/modules/live-view.md.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [service.yaml]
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
                  - {name: FLAGSHIP_PRINCIPAL__RESOURCE_PROXY__URL, value: "https://flagship-live-view.flagship-system.svc:9090"}
                  - {name: FLAGSHIP_PRINCIPAL__REDIS_PROXY_LISTEN, value: "0.0.0.0:6379"}
                ports:
                  - {name: redis, containerPort: 6379}
                volumeMounts:
                  - {name: redis, mountPath: /etc/redis, readOnly: true}
            volumes:
              - name: redis
                secret: {secretName: argocd-redis, optional: true}
