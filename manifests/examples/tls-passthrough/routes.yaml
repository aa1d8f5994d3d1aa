apiVersion: gateway.networking.k8s.io/v1alpha2
kind: TLSRoute
metadata: {name: flagship, namespace: flagship-system}
spec:
  # A listener with `protocol: TLS` and `tls.mode: Passthrough`.
  parentRefs: [{name: public, namespace: gateways}]
  hostnames: [fleet.example]
  rules:
    - backendRefs: [{name: flagship, port: 9443}]
---
apiVersion: gateway.networking.k8s.io/v1alpha2
kind: TLSRoute
metadata: {name: flagship-principal, namespace: flagship-system}
spec:
  # A listener with `protocol: TLS` and `tls.mode: Passthrough`.
  parentRefs: [{name: public, namespace: gateways}]
  hostnames: [agents.fleet.example]
  rules:
    - backendRefs: [{name: flagship-principal, port: 8443}]
