{{- /* 0.1.0 served the management cluster by default, and a stock Sveltos enrols it as mgmt/mgmt. */}}
{{- $served := dig "sveltos" "namespaces" list (include "fleetgate.sources" . | fromYaml) }}
{{- if and .Release.IsUpgrade (not (hasKey .Values.config "serveManagementCluster")) (or (has "*" $served) (has "mgmt" $served)) (.Capabilities.APIVersions.Has "lib.projectsveltos.io/v1beta1") }}
{{- $running := lookup "apps/v1" "Deployment" .Release.Namespace (include "fleetgate.name" .) }}
{{- if eq (dig "metadata" "labels" "app.kubernetes.io/version" "" $running) "0.1.0" }}
{{- with lookup "lib.projectsveltos.io/v1beta1" "SveltosCluster" "mgmt" "mgmt" }}
{{- if eq (dig "metadata" "annotations" "fleetgate.dev/ignore" "false" .) "false" }}
  {{- fail "the management cluster, sveltos/mgmt/mgmt, is no longer served by default. Set config.serveManagementCluster to true if callers use it, and to false if none does" }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
