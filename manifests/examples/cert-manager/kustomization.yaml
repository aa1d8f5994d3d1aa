# Serves the proxy with a certificate from cert-manager. Copy this, and set your own issuer and name.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [certificate.yaml]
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
                  - {name: FLAGSHIP_PROXY__TLS__CERT_FILE, value: "/etc/tls/tls.crt"}
                  - {name: FLAGSHIP_PROXY__TLS__KEY_FILE, value: "/etc/tls/tls.key"}
                volumeMounts:
                  - {name: tls, mountPath: /etc/tls, readOnly: true}
            volumes:
              - name: tls
                secret: {secretName: flagship-proxy-tls}
