{{- $digest := include (print .Template.BasePath "/config.yaml") . | sha256sum | trunc 16 -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: flagship-agent
  namespace: {{ quote .Release.Namespace }}
  labels: {app.kubernetes.io/name: flagship-agent}
spec:
  # Two would take the link from each other in turn, so there is no PodDisruptionBudget either.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/name: flagship-agent}
  template:
    metadata:
      labels: {{ merge (dict "app.kubernetes.io/name" "flagship-agent") .Values.podLabels | toJson }}
      annotations: {{ merge (dict "flagship.dev/config" $digest) .Values.podAnnotations | toJson }}
    spec:
      serviceAccountName: flagship-agent
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      {{- include "flagship-agent.placement" . | nindent 6 }}
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: flagship
          image: {{ include "flagship-agent.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [agent, --config=/etc/flagship/agent.yaml]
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
          resources: {{ toJson .Values.resources }}
          envFrom:
            - configMapRef: {name: flagship-agent-settings, optional: true}
          {{- with .Values.env }}
          env: {{ toJson . }}
          {{- end }}
          ports:
            - {name: admin, containerPort: {{ include "flagship-agent.adminPort" . }}}
          volumeMounts:
            - {name: config, mountPath: /etc/flagship, readOnly: true}
            {{- range .Values.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - name: config
          projected:
            sources:
              - configMap: {name: flagship-agent}
              - secret: {name: flagship-agent-enrolment, optional: true}
              - secret: {name: argocd-redis, optional: true, items: [{key: auth, path: redis-password}]}
              {{- if .Values.files }}
              - secret: {name: flagship-agent-files}
              {{- end }}
        {{- range .Values.volumes }}
        - {{ toJson . }}
        {{- end }}
