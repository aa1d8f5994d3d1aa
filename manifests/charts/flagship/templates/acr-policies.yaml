{{- if and (dig "acr_pull" "enabled" false .Values.config) (semverCompare ">= 1.30.0-0" .Capabilities.KubeVersion.Version) }}
{{- $usual := "api://AzureCRTokenExchange" }}
{{ .Files.Get "kustomize/components/acr-pull/policies.yaml"
  | replace "flagship-system:flagship'" (printf "%s:flagship'" .Release.Namespace)
  | replace (squote $usual) (dig "acr_pull" "token_audience" $usual .Values.config | toJson) }}
{{- end }}
