{{- with .Values.serviceMonitor }}
{{- if .enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "fleetgate.metadata" (list $ "" .labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "fleetgate.selector" $ | nindent 6 }}
      app.kubernetes.io/component: admin
  endpoints:
  - port: admin
    interval: {{ .interval }}
    {{- /* A target label named `cluster` must not displace fleetgate's. */}}
    honorLabels: true
    relabelings:
    - {action: replace, targetLabel: job, replacement: {{ include "fleetgate.name" $ }}}
    metricRelabelings:
    {{- /* A source's namespace would displace the release's, by which the alerts select. */}}
    - {action: replace, sourceLabels: [__name__, namespace], regex: "fleetgate_source_up;(.*)", targetLabel: exported_namespace}
    - {action: replace, sourceLabels: [__name__], regex: fleetgate_source_up, targetLabel: namespace, replacement: {{ quote $.Release.Namespace }}}
    {{- with .metricRelabelings }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
{{- end }}
{{- end }}
