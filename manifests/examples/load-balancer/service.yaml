apiVersion: v1
kind: Service
metadata: {name: flagship-public, namespace: flagship-system}
spec:
  type: LoadBalancer
  selector: {app.kubernetes.io/name: flagship}
  ports:
    - {name: proxy, port: 9443, targetPort: proxy}
    - {name: principal, port: 8443, targetPort: principal}
