{{- $known := .Files.Get "files/manager-accounts.yaml" | fromYaml }}
{{- range $manager, $values := .Values.managers }}
{{- if ($values).enabled }}
{{- if not (or $.Values.callerRoles.create $values.clusterRole) }}
  {{- fail (printf "managers.%s needs callerRoles.create, or a clusterRole of your own" $manager) }}
{{- end }}
{{- $usual := get $known $manager }}
{{- $namespaces := $values.clusterNamespaces | default (include "fleetgate.namespaces" $ | fromJsonArray) }}
{{- range has "*" $namespaces | ternary (list "") $namespaces }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ if not . }}Cluster{{ end }}RoleBinding
metadata:
  {{- /* A binding's role cannot be changed, so another role needs another binding. */}}
  name: {{ list (include "fleetgate.name" $) $manager $values.clusterRole | compact | join "-" | quote }}
  {{- with . }}
  namespace: {{ quote . }}
  {{- end }}
  labels:
    {{- include "fleetgate.labels" $ | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ $values.clusterRole | default (print (include "fleetgate.name" $) "-admin") | quote }}
subjects:
{{- range $values.serviceAccounts | default $usual.accounts }}
- {kind: ServiceAccount, name: {{ quote . }}, namespace: {{ $values.namespace | default $usual.namespace | quote }}}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
