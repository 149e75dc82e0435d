{{/* `namespaces`, as ["*"] if it means all. */}}
{{- define "fleetgate.namespaces" -}}
{{- $listed := .Values.namespaces | default (list "*") }}
{{- has "*" $listed | ternary (list "*") $listed | toJson }}
{{- end }}

{{/* The configuration's `sources`. RBAC is derived from the same text, so the two cannot disagree. */}}
{{- define "fleetgate.sources" -}}
{{- $sources := dict }}
{{- $scopes := list }}
{{- range $name, $source := omit .Values.sources "file" }}
  {{- if not (and $source $source.enabled) }}
  {{- else if eq $name "secret" }}
    {{- $_ := set $sources $name (deepCopy $source.entries) }}
    {{- $scopes = concat $scopes $sources.secret }}
  {{- else }}
    {{- $_ := set $sources $name (omit $source "enabled") }}
    {{- $scopes = append $scopes (get $sources $name) }}
  {{- end }}
{{- end }}
{{- if and $scopes (not .Values.namespaces) }}
  {{- fail "set `namespaces` to those that hold your clusters' objects, or to [\"*\"] for all. Whoever can create a Secret in one can add a cluster to the fleet" }}
{{- end }}
{{- $allowed := include "fleetgate.namespaces" . | fromJsonArray }}
{{- range $scope := $scopes }}
  {{- $own := $scope.namespaces | default (list "*") }}
  {{- $_ := set $scope "namespaces" (has "*" $own | ternary $allowed $own) }}
  {{- range concat $scope.namespaces ($scope.seedSecretNamespaces | default list) }}
    {{- if not (or (has "*" $allowed) (has . $allowed)) }}
      {{- fail (printf "a source lists the namespace %s, which is not in `namespaces`" .) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- with .Values.sources.file }}
  {{- $_ := set $sources "file" . }}
{{- end }}
{{- if not $sources }}
  {{- fail "every source is off, so there would be no cluster to serve" }}
{{- end }}
{{- toYaml $sources }}
{{- end }}

{{/* The sources that are on, as ids and grants name them. */}}
{{- define "fleetgate.sourceNames" -}}
{{- range include "fleetgate.sources" . | fromYaml | keys | sortAlpha }}
- {{ . }}
{{- if eq . "kubermatic" }}
- kubermatic-seed
{{- end }}
{{- end }}
{{- end }}

{{- define "fleetgate.config" -}}
{{- $address := .Values.listenAddress | replace "::" "[::]" -}}
apiVersion: fleetgate.dev/v1
kind: ProxyConfig
listen: "{{ $address }}:8443"
adminListen: "{{ $address }}:8080"
threads: {{ .Values.threads }}
tls:
  certFile: /etc/fleetgate/tls/tls.crt
  keyFile: /etc/fleetgate/tls/tls.key
  {{- with .Values.config.tls }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
sources:
  {{- include "fleetgate.sources" . | nindent 2 }}
{{- with .Values.shutdown }}
{{- if gt (int .drainSeconds) (int .timeoutSeconds) }}
  {{- fail "shutdown.drainSeconds is longer than shutdown.timeoutSeconds" }}
{{- end }}
shutdown:
  delay: {{ .delaySeconds }}s
  drain: {{ .drainSeconds }}s
  timeout: {{ .timeoutSeconds }}s
{{- end }}
{{- with .Values.hostRouting.domain }}
hostRouting:
  domain: {{ quote . }}
{{- end }}
{{- if (.Values.agents).enabled }}
agents:
  listen: "{{ $address }}:8444"
  peers: ["{{ include "fleetgate.name" . }}-peers.{{ .Release.Namespace }}.svc.{{ .Values.clusterDomain }}.:8444"]
  {{- if .Values.agents.existingSecret }}
  tls:
    certFile: /etc/fleetgate/agents-tls/tls.crt
    keyFile: /etc/fleetgate/agents-tls/tls.key
  {{- end }}
{{- end }}
{{- if not .Values.events.enabled }}
events:
  enabled: false
{{- end }}
{{- with omit .Values.config "tls" }}
{{ toYaml . }}
{{- end }}
{{- end }}
