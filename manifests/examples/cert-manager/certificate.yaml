apiVersion: cert-manager.io/v1
kind: Certificate
metadata: {name: flagship-proxy, namespace: flagship-system}
spec:
  secretName: flagship-proxy-tls
  # The APIService needs the second.
  dnsNames: [fleet.example, flagship.flagship-system.svc]
  issuerRef: {kind: ClusterIssuer, name: your-issuer}
