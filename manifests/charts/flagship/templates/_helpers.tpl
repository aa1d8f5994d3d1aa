{{/* The daemon's config, with the defaults that depend on the release. */}}
{{- define "flagship.config" -}}
{{- $given := deepCopy .Values.config }}
{{- $service := printf "flagship.%s.svc" .Release.Namespace }}
{{- /* The delay is time for Services to stop sending connections to a pod that ends. */}}
{{- $defaults := dict "hub" (dict "namespace" .Release.Namespace) "shutdown" (dict "delay" "5s") }}
{{- if include "flagship.syncsArgoCd" . }}
{{- /* Argo CD asks a cluster for its version and kinds before it accepts an Application. */}}
{{- $listen := dig "principal" "resource_proxy" "listen" "0.0.0.0:9090" $given }}
{{- $host := ternary (printf "flagship-live-view.%s.svc" .Release.Namespace) $service (hasKey $given.principal "redis_proxy_listen") }}
{{- $url := printf "https://%s:%s" $host (regexFind "[0-9]+$" $listen) }}
{{- $_ := set $defaults "principal" (dict "resource_proxy" (dict "listen" $listen "url" $url)) }}
{{- else }}
{{- $_ := set $defaults "principal" (dict "argocd_enabled" false) }}
{{- end }}
{{- /* The daemon takes its Services to be in hub.namespace. */}}
{{- if and (ne (dig "hub" "namespace" .Release.Namespace $given) .Release.Namespace) (not (dig "proxy" "tls" "cert_file" "" $given)) }}
{{- $_ := set $defaults "proxy" (dict "tls" (dict "names" (list $service))) }}
{{- end }}
{{- toYaml (mergeOverwrite $defaults $given) }}
{{- end }}

{{- define "flagship.syncsArgoCd" -}}
{{- $principal := .Values.config.principal | default dict }}
{{- if and $principal.enabled (dig "argocd_enabled" (hasKey $principal "argocd_namespace") $principal) }}true{{ end }}
{{- end }}

{{- define "flagship.argoCdNamespace" -}}
{{ dig "principal" "argocd_namespace" "argocd" .Values.config }}
{{- end }}

{{/* The ports on which the daemon listens, by name. */}}
{{- define "flagship.ports" -}}
{{- $config := include "flagship.config" . | fromYaml }}
{{- $addresses := dict "admin" (dig "admin" "listen" ":8080" $config) }}
{{- if dig "proxy" "enabled" true $config }}
{{- $_ := set $addresses "proxy" (dig "proxy" "listen" ":9443" $config) }}
{{- end }}
{{- if dig "principal" "enabled" false $config }}
{{- $_ := set $addresses "principal" (dig "principal" "listen" ":8443" $config) }}
{{- $_ := set $addresses "peers" (dig "principal" "peer_listen" ":8444" $config) }}
{{- $_ := set $addresses "resources" (dig "principal" "resource_proxy" "listen" "" $config) }}
{{- $_ := set $addresses "redis" (dig "principal" "redis_proxy_listen" "" $config) }}
{{- end }}
{{- range $name, $address := $addresses }}
{{- with $address }}
{{ $name }}: {{ regexFind "[0-9]+$" . }}
{{- end }}
{{- end }}
{{- end }}

{{/*
The objects of one of the kustomize install's files, moved to this release's namespaces, so that both installs give the
same rights. Takes the root context and the file's path.
*/}}
{{- define "flagship.fromKustomize" -}}
{{- $root := first . }}
{{- $own := $root.Release.Namespace }}
{{- $namespaces := dict "flagship-system" (dig "hub" "namespace" $own $root.Values.config) "argocd" (include "flagship.argoCdNamespace" $root) }}
{{- range splitList "\n---\n" ($root.Files.Get (printf "kustomize/%s" (last .)) | required (printf "%s is missing" (last .))) }}
{{- $object := fromYaml . }}
{{- with get $namespaces ($object.metadata.namespace | default "") }}
{{- $_ := set $object.metadata "namespace" . }}
{{- end }}
{{- if $object.subjects }}
{{- $subjects := list }}
{{- range $object.subjects }}
{{- if eq .name "flagship" }}{{ $_ := set . "namespace" $own }}{{ end }}
{{- /* A member's account is left out elsewhere, or whoever got its namespace could make it. */}}
{{- if eq (.namespace | default $own) $own }}{{ $subjects = append $subjects . }}{{ end }}
{{- end }}
{{- $_ := set $object "subjects" $subjects }}
{{- end }}
{{- if eq $object.kind "ServiceAccount" }}
{{- $_ := mergeOverwrite $object.metadata (dict "namespace" $own "annotations" $root.Values.serviceAccount.annotations) }}
{{- else if eq $object.kind "APIService" }}
{{- $_ := mergeOverwrite $object.spec.service (dict "namespace" $own "port" (include "flagship.ports" $root | fromYaml).proxy) }}
{{- else if eq $object.kind "CustomResourceDefinition" }}
{{- /* Deleting a CRD deletes its objects, and with AcrPullBindings every pull secret. */}}
{{- $_ := set $object.metadata "annotations" (dict "helm.sh/resource-policy" "keep" "resources.gardener.cloud/keep-object" "true") }}
{{- end }}
{{- if ne $object.kind "Namespace" }}
---
{{ toYaml $object }}
{{- end }}
{{- end }}
{{- end }}

{{/* Binds one of flagship's ClusterRoles in some namespaces. Takes the root context, the role and the namespaces. */}}
{{- define "flagship.bind" -}}
{{- $root := index . 0 }}
{{- $role := index . 1 }}
{{- range uniq (index . 2) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: {{ $role }}, namespace: {{ quote . }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $role }}}
subjects: [{kind: ServiceAccount, name: flagship, namespace: {{ quote $root.Release.Namespace }}}]
{{- end }}
{{- end }}

{{- define "flagship.image" -}}
{{- with .Values.image -}}
{{ .repository }}{{ if not (regexMatch "[:@][^/]*$" .repository) }}:{{ .tag | default $.Chart.AppVersion }}{{ end }}
{{- end }}
{{- end }}

{{/* The fields of the pod that are passed on as they are. */}}
{{- define "flagship.placement" -}}
{{- range $field := list "imagePullSecrets" "nodeSelector" "tolerations" "affinity" "initContainers" }}
{{- with get $.Values $field }}
{{ $field }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- end }}
