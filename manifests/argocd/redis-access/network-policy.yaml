# Argo CD's own policy admits only Argo CD to its Redis.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: argocd-redis-from-flagship}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: argocd-redis}
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: flagship-system}
          podSelector:
            matchExpressions: [{key: app.kubernetes.io/name, operator: In, values: [flagship, flagship-agent]}]
      ports: [{port: 6379}]
