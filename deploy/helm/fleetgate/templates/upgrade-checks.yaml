{{- /* 0.1.0 served the management cluster by default, and only its operator knows whether callers use it. */}}
{{- if and .Release.IsUpgrade (not (hasKey .Values.config "serveManagementCluster")) }}
{{- $running := lookup "apps/v1" "Deployment" .Release.Namespace (include "fleetgate.name" .) }}
{{- if eq (dig "metadata" "labels" "app.kubernetes.io/version" "" $running) "0.1.0" }}
  {{- fail "the management cluster is no longer served by default. Set config.serveManagementCluster to true if callers use it, and to false if none does" }}
{{- end }}
{{- end }}
