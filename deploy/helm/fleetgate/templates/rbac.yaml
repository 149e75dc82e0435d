{{- if .Values.rbac.create }}
{{- include "fleetgate.rbac" (list $ (include "fleetgate.name" .) (include "fleetgate.serviceAccount" .) (include "fleetgate.grants" .)) }}
{{- end }}
