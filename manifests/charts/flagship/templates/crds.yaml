{{- /* Not in crds/, which helm never upgrades. */}}
{{- if .Values.crds.flagship }}
{{ include "flagship.fromKustomize" (list . "base/crds.yaml") }}
{{- end }}
{{- if and .Values.crds.acrPull (dig "acr_pull" "enabled" false .Values.config) }}
{{ include "flagship.fromKustomize" (list . "components/acr-pull/crds.yaml") }}
{{- end }}
