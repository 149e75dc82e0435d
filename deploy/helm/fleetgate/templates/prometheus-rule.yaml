{{- with .Values.prometheusRule }}
{{- if .enabled }}
{{- /* Each release alerts on its own series only. */}}
{{- $own := printf "job=%q, namespace=%q" (include "fleetgate.name" $) $.Release.Namespace }}
{{- $group := first ($.Files.Get "files/alerts.yaml" | replace `job="fleetgate"` $own | fromYaml).groups }}
{{- $shown := list }}
{{- range ($.Values.config).metricLabels }}
  {{- $shown = append $shown (regexReplaceAll "[^A-Za-z0-9]" . "_" | printf "label_%s") }}
{{- end }}
{{- $rules := list }}
{{- $unknown := .disabled }}
{{- range $rule := $group.rules }}
  {{- if .alert }}
    {{- $_ := mergeOverwrite .labels $.Values.prometheusRule.alertLabels }}
  {{- end }}
  {{- /* An alert about one cluster gets that cluster's labels. topk keeps one replica's series. */}}
  {{- if and $shown (contains "$labels.cluster" (toJson .annotations)) }}
    {{- $labels := printf "topk by (cluster) (1, fleetgate_cluster_labels{%s})" $own }}
    {{- $_ := set $rule "expr" (printf "(%s) * on (cluster) group_left (%s) %s" .expr (uniq $shown | join ", ") $labels) }}
  {{- end }}
  {{- if has .alert $unknown }}
    {{- $unknown = without $unknown .alert }}
  {{- else }}
    {{- $rules = append $rules $rule }}
  {{- end }}
{{- end }}
{{- with $unknown }}
  {{- fail (printf "prometheusRule.disabled lists %s, which is no alert" (first .)) }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "fleetgate.metadata" (list $ "" .labels) | nindent 2 }}
spec:
  groups:
  - name: {{ $group.name }}
    rules:
    {{- toYaml $rules | nindent 4 }}
{{- end }}
{{- end }}
