{{/* Each mode has a name of its own, so that Helm and cert-manager never write the same Secret. */}}
{{- define "fleetgate.tlsSecret" -}}
{{- if eq .Values.tls.mode "generated" }}
  {{- include "fleetgate.name" . }}-tls
{{- else if eq .Values.tls.mode "certManager" }}
  {{- include "fleetgate.name" . }}-issued-tls
{{- else }}
  {{- required "tls.mode existingSecret needs tls.existingSecret" .Values.tls.existingSecret }}
{{- end }}
{{- end }}

{{- define "fleetgate.dnsNames" -}}
{{- $name := include "fleetgate.name" . }}
{{- $service := print $name "." .Release.Namespace }}
{{- $names := list (print $service ".svc") (print $service ".svc." .Values.clusterDomain) $service $name "localhost" }}
{{- with .Values.hostRouting.domain }}
  {{- $names = append $names (print "*." .) }}
{{- end }}
{{- concat $names .Values.tls.extraNames | uniq | toJson }}
{{- end }}

{{- define "fleetgate.signer" -}}
{{- if not (has (toString .Values.tls.signer) (toStrings .Values.tls.authorities)) }}
  {{- fail "tls.signer is not among tls.authorities" }}
{{- end }}
{{- .Values.tls.signer }}
{{- end }}

{{/* Takes (list $ pem), since a generated CA is known only to the template that makes it. */}}
{{- define "fleetgate.caBundle" -}}
{{- $ := first . }}
{{- $pem := last . | trim }}
{{- $name := print (include "fleetgate.name" $) "-ca" }}
{{- if and $pem (include "fleetgate.publish.enabled" $) }}
{{- /* The publisher has a copy of its own, since trust-manager may not select its namespace. */}}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "fleetgate.publish.name" $ }}-ca
  namespace: {{ quote $.Release.Namespace }}
  labels:
    {{- include "fleetgate.publish.labels" $ | nindent 4 }}
data:
  ca.crt: |
    {{- $pem | nindent 4 }}
{{- end }}
{{- with $.Values.caBundle }}
{{- if and .namespaces .trustManager.enabled }}
  {{- fail "use either caBundle.namespaces or caBundle.trustManager: both write the same ConfigMap" }}
{{- else if not $pem }}
  {{- if or .namespaces .trustManager.enabled }}
    {{- fail (printf "with tls.mode %s, set caBundle.pem to the CA that callers should trust" $.Values.tls.mode) }}
  {{- end }}
{{- else if .trustManager.enabled }}
---
apiVersion: trust.cert-manager.io/v1alpha1
kind: Bundle
metadata:
  name: {{ $name }}
  labels:
    {{- include "fleetgate.labels" $ | nindent 4 }}
spec:
  sources:
  - inLine: |
      {{- $pem | nindent 6 }}
  target:
    configMap:
      key: ca.crt
    namespaceSelector:
      {{- toYaml .trustManager.namespaceSelector | nindent 6 }}
{{- else }}
{{- range prepend .namespaces $.Release.Namespace | uniq }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  namespace: {{ quote . }}
  labels:
    {{- include "fleetgate.labels" $ | nindent 4 }}
data:
  ca.crt: |
    {{- $pem | nindent 4 }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
