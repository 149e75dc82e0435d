{{/* Short enough for the longest suffix to fit in a Service's name. */}}
{{- define "fleetgate.name" -}}
{{- $name := contains "fleetgate" .Release.Name | ternary .Release.Name (print .Release.Name "-fleetgate") }}
{{- .Values.fullnameOverride | default $name | trunc 57 | trimSuffix "-" }}
{{- end }}

{{- define "fleetgate.selector" -}}
app.kubernetes.io/name: fleetgate
app.kubernetes.io/instance: {{ quote .Release.Name }}
{{- end }}

{{- define "fleetgate.labels" -}}
{{- merge (include "fleetgate.ownLabels" . | fromYaml) (.Values.commonLabels | default dict) | toYaml }}
{{- end }}

{{- define "fleetgate.ownLabels" -}}
{{ include "fleetgate.selector" . }}
app.kubernetes.io/version: {{ quote .Chart.AppVersion }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ print .Chart.Name "-" .Chart.Version | replace "+" "_" }}
{{- end }}

{{/* Takes (list $ suffix), and optionally more labels. */}}
{{- define "fleetgate.metadata" -}}
{{- $ := first . -}}
name: {{ include "fleetgate.name" $ }}{{ index . 1 }}
namespace: {{ quote $.Release.Namespace }}
labels:
  {{- merge (include "fleetgate.labels" $ | fromYaml) (slice . 2 | first | default dict) | toYaml | nindent 2 }}
{{- end }}

{{- define "fleetgate.serviceAccount" -}}
{{- if not (or .Values.serviceAccount.create .Values.serviceAccount.name) }}
  {{- fail "serviceAccount.name is needed when serviceAccount.create is false" }}
{{- end }}
{{- .Values.serviceAccount.name | default (include "fleetgate.name" .) }}
{{- end }}

{{- define "fleetgate.image" -}}
{{- with .Values.image -}}
image: "{{ .repository }}{{ if .digest }}@{{ .digest }}{{ else }}:{{ .tag | default $.Chart.AppVersion }}{{ end }}"
imagePullPolicy: {{ .pullPolicy }}
{{- end }}
{{- end }}

{{/* The fields of a pod that come from values of the same names. */}}
{{- define "fleetgate.placement" -}}
{{- range $key := list "imagePullSecrets" "priorityClassName" "nodeSelector" "tolerations" "affinity" "dnsPolicy" "dnsConfig" "hostAliases" }}
{{- with index $.Values $key }}
{{ dict $key . | toYaml }}
{{- end }}
{{- end }}
{{- end }}

{{/* Takes a Service's values, and gives its type with the settings of a load balancer. */}}
{{- define "fleetgate.serviceType" -}}
type: {{ .type }}
{{- with .externalTrafficPolicy }}
externalTrafficPolicy: {{ . }}
{{- end }}
{{- range $key := list "loadBalancerSourceRanges" "loadBalancerClass" }}
{{- with index $ $key }}
{{- if ne $.type "LoadBalancer" }}
  {{- fail (printf "%s needs a Service of the type LoadBalancer" $key) }}
{{- end }}
{{ dict $key . | toYaml }}
{{- end }}
{{- end }}
{{- end }}

{{/* Empty if locks are off. They are on under `--reuse-values` too, which leaves newer defaults out. */}}
{{- define "fleetgate.hasLocks" -}}
{{- if dig "enabled" true (.Values.locks | default dict) }}true{{ end }}
{{- end }}
