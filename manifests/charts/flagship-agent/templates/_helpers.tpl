{{/* The agent's config. It enrols, unless it has another way to log in. */}}
{{- define "flagship-agent.config" -}}
{{- $config := deepCopy .Values.config }}
{{- $_ := required "set config.principal.url; `flagship join NAME --agent --helm-values` prints it" (dig "principal" "url" "" $config) }}
{{- $auth := $config.auth | default dict }}
{{- if or (not $auth) (hasKey $auth "enrolment") }}
{{- $enrolment := dict "token_file" "/etc/flagship/token" "namespace" .Release.Namespace }}
{{- $config = mergeOverwrite (dict "auth" (dict "enrolment" $enrolment)) $config }}
{{- end }}
{{- $config = mergeOverwrite (dict "argocd" (dict "enabled" (not (empty (omit $config.argocd "live_view"))))) $config }}
{{- toYaml $config }}
{{- end }}

{{- define "flagship-agent.adminPort" -}}
{{ dig "admin" "listen" ":8080" .Values.config | regexFind "[0-9]+$" }}
{{- end }}

{{/* Binds a ClusterRole to the agent everywhere. Takes the root context and the role. */}}
{{- define "flagship-agent.bind" -}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: {{ last . }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ last . }}}
subjects: [{kind: ServiceAccount, name: flagship-agent, namespace: {{ quote (first .).Release.Namespace }}}]
{{- end }}

{{- define "flagship-agent.image" -}}
{{- with .Values.image -}}
{{ .repository }}{{ if not (regexMatch "[:@][^/]*$" .repository) }}:{{ .tag | default $.Chart.AppVersion }}{{ end }}
{{- end }}
{{- end }}

{{/* The fields of the pod that are passed on as they are. */}}
{{- define "flagship-agent.placement" -}}
{{- range $field := list "imagePullSecrets" "nodeSelector" "tolerations" "affinity" "initContainers" }}
{{- with get $.Values $field }}
{{ $field }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- end }}
