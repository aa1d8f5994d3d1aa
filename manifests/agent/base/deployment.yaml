apiVersion: apps/v1
kind: Deployment
metadata:
  name: flagship-agent
  namespace: flagship-system
  labels: {app.kubernetes.io/name: flagship-agent}
spec:
  # Two would take the link from each other in turn.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/name: flagship-agent}
  template:
    metadata:
      labels: {app.kubernetes.io/name: flagship-agent}
    spec:
      serviceAccountName: flagship-agent
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: flagship
          image: flagship
          args: [agent, --config=/etc/flagship/agent.yaml]
          # Yours: HTTPS_PROXY, or any setting as FLAGSHIP_SECTION__KEY. `flagship join` never writes it.
          envFrom:
            - configMapRef: {name: flagship-agent-settings, optional: true}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          livenessProbe:
            httpGet: {path: /healthz, port: admin}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 2
          volumeMounts:
            - {name: config, mountPath: /etc/flagship, readOnly: true}
          ports:
            - {name: admin, containerPort: 8080}
          resources:
            requests: {cpu: 10m, memory: 32Mi}
            limits: {memory: 512Mi}
      volumes:
        - name: config
          projected:
            sources:
              - configMap: {name: flagship-agent}
              - secret: {name: flagship-agent-enrolment, optional: true}
              - secret: {name: argocd-redis, optional: true, items: [{key: auth, path: redis-password}]}
