{{- $ports := include "flagship.ports" . | fromYaml }}
{{- $labels := dict "app.kubernetes.io/name" "flagship" }}
{{- $priority := .Values.priorityClassName }}
{{- if .Values.gardener }}
{{- /* An extension's namespace denies all traffic but what such labels allow. Shoots are behind the seed's istio. */}}
{{- range list "dns" "runtime-apiserver" "public-networks" "private-networks" }}
{{- $_ := set $labels (printf "networking.gardener.cloud/to-%s" .) "allowed" }}
{{- end }}
{{- $_ := set $labels "networking.resources.gardener.cloud/to-all-istio-ingresses-istio-ingressgateway-tcp-9443" "allowed" }}
{{- $priority = $priority | default (dig "runtimeCluster" "priorityClassName" "gardener-system-900" .Values.gardener) }}
{{- end }}
{{- $digest := print (include "flagship.config" .) (toJson .Values.files) | sha256sum | trunc 16 -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: flagship
  namespace: {{ quote .Release.Namespace }}
  labels: {app.kubernetes.io/name: flagship}
spec:
  replicas: {{ .Values.replicas }}
  selector:
    matchLabels: {app.kubernetes.io/name: flagship}
  template:
    metadata:
      labels: {{ merge $labels .Values.podLabels | toJson }}
      annotations: {{ merge (dict "flagship.dev/config" $digest) .Values.podAnnotations | toJson }}
    spec:
      serviceAccountName: flagship
      {{- with $priority }}
      priorityClassName: {{ quote . }}
      {{- end }}
      {{- include "flagship.placement" . | nindent 6 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: flagship}
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: flagship
          image: {{ include "flagship.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [serve, --config=/etc/flagship/hub.yaml]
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
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            {{- range .Values.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            {{- range $name, $port := $ports }}
            - {name: {{ $name }}, containerPort: {{ $port }}}
            {{- end }}
          volumeMounts:
            - {name: config, mountPath: /etc/flagship, readOnly: true}
            {{- if .Values.files }}
            - {name: files, mountPath: /etc/flagship-files, readOnly: true}
            {{- end }}
            {{- if $ports.redis }}
            - {name: redis, mountPath: /etc/redis, readOnly: true}
            {{- end }}
            {{- range .Values.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - name: config
          configMap: {name: flagship-config}
        {{- if .Values.files }}
        - name: files
          secret: {secretName: flagship-files}
        {{- end }}
        {{- if $ports.redis }}
        - name: redis
          secret: {secretName: argocd-redis, optional: true}
        {{- end }}
        {{- range .Values.volumes }}
        - {{ toJson . }}
        {{- end }}
{{- if .Values.podDisruptionBudget.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: flagship, namespace: {{ quote .Release.Namespace }}}
spec:
  maxUnavailable: {{ .Values.podDisruptionBudget.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: flagship}
{{- end }}
