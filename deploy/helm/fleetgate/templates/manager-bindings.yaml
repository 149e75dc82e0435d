{{- $known := .Files.Get "files/manager-accounts.yaml" | fromYaml }}
{{- range $manager, $values := .Values.managers }}
{{- if ($values).enabled }}
{{- if not (or $.Values.callerRoles.create $values.clusterRole) }}
  {{- fail (printf "managers.%s needs callerRoles.create, or a clusterRole of your own" $manager) }}
{{- end }}
{{- $usual := get $known $manager }}
{{- range $values.clusterNamespaces | default $.Values.namespaces | default (list "") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ if not . }}Cluster{{ end }}RoleBinding
metadata:
  name: {{ include "fleetgate.name" $ }}-{{ $manager }}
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
