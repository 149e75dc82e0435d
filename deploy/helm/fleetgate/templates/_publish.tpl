{{/* `helm upgrade --reuse-values` from a release without `publish` gives it no defaults. */}}
{{- define "fleetgate.publish.enabled" -}}
{{- if (.Values.publish).enabled }}true{{ end }}
{{- end }}

{{- define "fleetgate.publish.name" -}}
{{- include "fleetgate.name" . | trunc 55 | trimSuffix "-" }}-publish
{{- end }}

{{/* Another name than the proxy's, whose Services must not select these pods. */}}
{{- define "fleetgate.publish.selector" -}}
app.kubernetes.io/name: fleetgate-publish
app.kubernetes.io/instance: {{ quote .Release.Name }}
{{- end }}

{{- define "fleetgate.publish.labels" -}}
{{- merge (include "fleetgate.publish.selector" . | fromYaml) (include "fleetgate.labels" . | fromYaml) | toYaml }}
{{- end }}

{{- define "fleetgate.publish.metadata" -}}
name: {{ include "fleetgate.publish.name" . }}
namespace: {{ quote .Release.Namespace }}
labels:
  {{- include "fleetgate.publish.labels" . | nindent 2 }}
{{- end }}

{{/* The targets, with "*" narrowed to what the proxy serves. RBAC is derived from the same text. */}}
{{- define "fleetgate.publish.targets" -}}
{{- $served := include "fleetgate.sourceNames" . | fromYamlArray }}
{{- $allowed := include "fleetgate.namespaces" . | fromJsonArray }}
{{- $targets := deepCopy .Values.publish.targets }}
{{- range $target := $targets }}
  {{- if and (eq .form "flux") (not $.Values.hostRouting.domain) }}
    {{- fail (printf "the target %s has the form flux, which needs hostRouting.domain" .name) }}
  {{- end }}
  {{- $_ := set . "sources" (has "*" .sources | ternary $served .sources) }}
  {{- range .sources }}
    {{- if not (has . $served) }}
      {{- fail (printf "the target %s lists the source %s, which is off" $target.name .) }}
    {{- end }}
  {{- end }}
  {{- /* A file's cluster can be in any namespace. */}}
  {{- if and (not (has "*" $allowed)) (without .sources "file") }}
    {{- $_ := set . "namespaces" (has "*" .namespaces | ternary $allowed .namespaces) }}
    {{- range .namespaces }}
      {{- if not (has . $allowed) }}
        {{- fail (printf "the target %s lists the namespace %s, which is not in `namespaces`" $target.name .) }}
      {{- end }}
    {{- end }}
  {{- end }}
{{- end }}
{{- toYaml $targets }}
{{- end }}

{{- define "fleetgate.publish.config" -}}
{{- if not .Values.publish.targets }}
  {{- fail "publish.enabled needs publish.targets" }}
{{- else if not (or (eq .Values.tls.mode "generated") .Values.caBundle.pem) }}
  {{- fail "publish.enabled needs caBundle.pem, since each pointer has a copy of the CA" }}
{{- end -}}
apiVersion: fleetgate.dev/v1
kind: PublishConfig
adminListen: "{{ .Values.listenAddress | replace "::" "[::]" }}:8080"
proxy:
  server: https://{{ include "fleetgate.name" . }}.{{ .Release.Namespace }}.svc:{{ .Values.service.port }}
  caFile: /etc/fleetgate/ca/ca.crt
  tokenFile: /etc/fleetgate/token/token
lease:
  name: {{ include "fleetgate.publish.name" . }}
  namespace: {{ quote .Release.Namespace }}
targets:
{{ include "fleetgate.publish.targets" . }}
{{- with merge (pick .Values.publish "prune") (pick .Values.config "log") }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{/* Each rule that the targets need, and where. The namespace "*" is the whole cluster. */}}
{{- define "fleetgate.publish.grants" -}}
{{- $verbs := list "get" "list" "watch" "create" "update" "delete" | toJson }}
- namespaces: [{{ quote .Release.Namespace }}]
  rule: {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
- namespaces: [{{ quote .Release.Namespace }}]
  rule: {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [{{ include "fleetgate.publish.name" . }}], verbs: [get, update]}
{{- range $target := include "fleetgate.publish.targets" . | fromYamlArray }}
{{- range .sources }}
{{- /* Only a cluster-wide binding reaches a file's cluster. */}}
- namespaces: {{ eq . "file" | ternary (list "*") $target.namespaces | toJson }}
  rule: {apiGroups: [{{ . }}.fleetgate.dev], resources: [clusters], verbs: [use]}
{{- end }}
{{- $into := list }}
{{- range .namespaces }}
  {{- $namespace := replace "{namespace}" . $target.intoNamespace }}
  {{- $into = append $into (contains "*" $namespace | ternary "*" $namespace) }}
{{- end }}
- namespaces: {{ toJson $into }}
{{- if eq .form "flux" }}
  rule: {apiGroups: [""], resources: [configmaps], verbs: {{ $verbs }}}
{{- else if eq .form "clusterprofile" }}
  rule: {apiGroups: [multicluster.x-k8s.io], resources: [clusterprofiles], verbs: {{ $verbs }}}
- namespaces: {{ toJson $into }}
  rule: {apiGroups: [multicluster.x-k8s.io], resources: [clusterprofiles/status], verbs: [update]}
{{- else }}
  rule: {apiGroups: [""], resources: [secrets], verbs: {{ $verbs }}}
{{- end }}
{{- if eq .form "sveltos" }}
- namespaces: {{ toJson $into }}
  rule: {apiGroups: [lib.projectsveltos.io], resources: [sveltosclusters], verbs: {{ $verbs }}}
{{- end }}
{{- end }}
{{- end }}
