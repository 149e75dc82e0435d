{{/* Each rule that the sources need, and where. The namespace "*" is the whole cluster. */}}
{{- define "fleetgate.grants" -}}
{{- $sources := include "fleetgate.sources" . | fromYaml }}
{{- $served := list }}
{{- range concat (omit $sources "secret" "file" | values) ($sources.secret | default list) }}
  {{- $served = concat $served .namespaces }}
{{- end }}
- namespaces: ["*"]
  rule: {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
- namespaces: ["*"]
  rule: {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
{{- /* Its UID shows when a managed cluster is the management cluster itself. */}}
- namespaces: ["*"]
  rule: {apiGroups: [""], resources: [namespaces], resourceNames: [kube-system], verbs: [get]}
- namespaces: {{ concat $served (dig "kubermatic" "seedSecretNamespaces" list $sources) | toJson }}
  rule: {apiGroups: [""], resources: [secrets], verbs: [get, list, watch]}
{{- $withEvents := $served }}
{{- if include "fleetgate.hasLocks" . }}
{{- $withEvents = append $served .Release.Namespace }}
- namespaces: {{ toJson $withEvents }}
  rule: {apiGroups: [fleetgate.dev], resources: [locks], verbs: [list, watch, create]}
- namespaces: {{ toJson $withEvents }}
  rule: {apiGroups: [fleetgate.dev], resources: [deletionbudgets], verbs: [get, list, watch]}
- namespaces: {{ toJson $withEvents }}
  rule: {apiGroups: [fleetgate.dev], resources: [deletionbudgets/status], verbs: [patch]}
{{- end }}
{{- if hasKey $sources "capi" }}
- namespaces: {{ $sources.capi.namespaces | toJson }}
  rule: {apiGroups: [cluster.x-k8s.io], resources: [clusters], verbs: [list, watch]}
{{- end }}
{{- if hasKey $sources "sveltos" }}
- namespaces: {{ $sources.sveltos.namespaces | toJson }}
  rule: {apiGroups: [lib.projectsveltos.io], resources: [sveltosclusters], verbs: [list, watch]}
{{- end }}
{{- if hasKey $sources "kubermatic" }}
- namespaces: {{ $sources.kubermatic.namespaces | toJson }}
  rule: {apiGroups: [kubermatic.k8c.io], resources: [seeds], verbs: [list, watch]}
- namespaces: ["*"]
  rule: {apiGroups: [kubermatic.k8c.io], resources: [clusters], verbs: [list, watch]}
{{- /* Kubernetes keeps the Events of cluster-scoped objects there. */}}
{{- $withEvents = append $withEvents "default" }}
{{- end }}
- namespaces: {{ toJson .Values.register.namespaces }}
  rule: {apiGroups: [""], resources: [secrets], verbs: [patch]}
{{- if .Values.events.enabled }}
- namespaces: {{ toJson $withEvents }}
  rule: {apiGroups: [""], resources: [events], verbs: [create]}
{{- end }}
{{- end }}

{{/* Takes (list $ name account grants), and gives a role and its binding for each namespace. */}}
{{- define "fleetgate.rbac" -}}
{{- $ := first . }}
{{- $name := index . 1 }}
{{- $account := index . 2 }}
{{- $rulesIn := dict }}
{{- range $grant := index . 3 | fromYamlArray }}
  {{- range has "*" .namespaces | ternary (list "*") (.namespaces | default list | uniq) }}
    {{- $_ := set $rulesIn . (append (get $rulesIn . | default list) $grant.rule) }}
  {{- end }}
{{- end }}

{{- range $namespace, $rules := $rulesIn }}
{{- $kind := "ClusterRole" }}
{{- $metadata := dict "name" $name "labels" (include "fleetgate.labels" $ | fromYaml) }}
{{- if ne $namespace "*" }}
  {{- $kind = "Role" }}
  {{- $_ := set $metadata "namespace" $namespace }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  {{- toYaml $metadata | nindent 2 }}
rules:
{{ uniq $rules | toYaml }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  {{- toYaml $metadata | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ $name }}
subjects:
- kind: ServiceAccount
  name: {{ quote $account }}
  namespace: {{ quote $.Release.Namespace }}
{{- end }}
{{- end }}
