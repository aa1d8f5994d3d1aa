# For Argo CD's API server only. Never expose it.
apiVersion: v1
kind: Service
metadata: {name: flagship-live-view, namespace: flagship-system}
spec:
  selector: {app.kubernetes.io/name: flagship}
  ports:
    - {name: resources, port: 9090, targetPort: resources}
    - {name: redis, port: 6379, targetPort: redis}
