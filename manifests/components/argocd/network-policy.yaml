# Only Argo CD may reach the Redis proxy and the resource proxy. Every other port stays open.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: flagship-live-view, namespace: flagship-system}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: flagship}
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: argocd}
    - ports:
        - {port: 1, endPort: 6378}
        - {port: 6380, endPort: 9089}
        - {port: 9091, endPort: 65535}
