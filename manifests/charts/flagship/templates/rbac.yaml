{{- $config := include "flagship.config" . | fromYaml }}
{{- $files := list "base/rbac.yaml" "base/roles.yaml" }}
{{- range list "access" "acr_pull" "csr_approver" "gardener" "importers" "principal" "token_requestor" }}
{{- if dig . "enabled" false $config }}
{{- $files = append $files (printf "components/%s/rbac.yaml" (replace "_" "-" .)) }}
{{- end }}
{{- end }}
{{- if include "flagship.syncsArgoCd" . }}
{{- $files = append $files "components/argocd/rbac.yaml" }}
{{- end }}
{{- if and (dig "principal" "enabled" false $config) (dig "principal" "self_registration" "enabled" false $config) }}
{{- $files = append $files "components/self-registration/rbac.yaml" }}
{{- end }}
{{- if and (dig "proxy" "enabled" true $config) (dig "proxy" "api_service" false $config) }}
{{- $files = append $files "components/api-service/api-service.yaml" }}
{{- end }}

{{- if dig "token_requestor" "enabled" false $config }}
{{- $grants := dig "token_requestor" "namespaces" dict $config }}
{{ include "flagship.bind" (list . "flagship-token-secrets" (without (keys $grants | sortAlpha) $config.hub.namespace)) }}
{{- range $grants }}
{{- if .hub }}{{ $files = append $files "member/token-minting.yaml" }}{{ end }}
{{- end }}
{{- end }}

{{- if dig "importers" "enabled" false $config }}
{{- range $importer := list "argocd" "capi" "fleet" "profile" }}
{{- $namespaces := list }}
{{- range dig "importers" $importer list $config }}
{{- $namespaces = concat $namespaces (.namespaces | default list) (.secret_namespaces | default list) }}
{{- end }}
{{ include "flagship.bind" (list $ (printf "flagship-import-%s" $importer) $namespaces) }}
{{- end }}
{{- end }}

{{- range uniq $files }}
{{ include "flagship.fromKustomize" (list $ .) }}
{{- end }}
