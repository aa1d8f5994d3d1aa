apiVersion: v1
kind: Service
metadata: {name: flagship-principal, namespace: flagship-system}
spec:
  selector: {app.kubernetes.io/name: flagship}
  ports:
    - {name: principal, port: 8443, targetPort: principal}
