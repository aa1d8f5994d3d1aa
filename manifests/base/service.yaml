# The admin port is on no Service. Monitoring scrapes the pods.
apiVersion: v1
kind: Service
metadata: {name: flagship, namespace: flagship-system}
spec:
  selector: {app.kubernetes.io/name: flagship}
  ports:
    - {name: proxy, port: 9443, targetPort: proxy}
