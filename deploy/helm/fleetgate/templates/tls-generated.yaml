{{- if eq .Values.tls.mode "generated" }}
{{- /* Even an empty list is an answer, and only a render with no cluster gets none. */}}
{{- if not (lookup "v1" "Secret" .Release.Namespace "") }}
  {{- fail "this render cannot read the cluster, so tls.mode generated would make a new CA and cut off every caller. Under Argo CD, set tls.mode to existingSecret or certManager. To check your values, add --dry-run=server" }}
{{- end }}
{{- $name := include "fleetgate.name" . }}
{{- /* Only an upgrade could renew the serving certificate, so it lasts as long as a CA. */}}
{{- $days := 3650 }}
{{- $authorities := dict }}
{{- $bundle := "" }}

{{- range toStrings .Values.tls.authorities }}
{{- $ca := dict }}
{{- with (lookup "v1" "Secret" $.Release.Namespace (print $name "-ca-" .)).data }}
  {{- $ca = buildCustomCert (get . "tls.crt") (get . "tls.key") }}
{{- else }}
  {{- $ca = genCA (print "fleetgate CA " . " " (randAlphaNum 8)) $days }}
{{- end }}
{{- $_ := set $authorities . $ca }}
{{- $bundle = print $bundle $ca.Cert }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "fleetgate.metadata" (list $ (print "-ca-" .)) | nindent 2 }}
type: kubernetes.io/tls
data:
  tls.crt: {{ b64enc $ca.Cert }}
  tls.key: {{ b64enc $ca.Key }}
{{- end }}
{{- $bundle = print $bundle .Values.caBundle.pem }}

{{- $secret := include "fleetgate.tlsSecret" . }}
{{- $old := lookup "v1" "Secret" .Release.Namespace $secret }}
{{- $signer := get $authorities (include "fleetgate.signer" .) }}
{{- if and $old (not (contains $signer.Cert (dig "data" "ca.crt" "" $old | b64dec))) }}
  {{- fail (printf "callers do not trust CA %v yet. Add a CA to tls.authorities in one upgrade, and make it tls.signer in a later one. To cut callers off instead, delete the Secret %s" .Values.tls.signer $secret) }}
{{- end }}

{{- $names := include "fleetgate.dnsNames" . | fromJsonArray }}
{{- $request := list $signer.Cert $names .Values.tls.extraIPs | toJson | sha256sum }}
{{- $serving := dict }}
{{- if eq $request (dig "metadata" "annotations" "checksum/request" "" $old) }}
  {{- $serving = buildCustomCert (get $old.data "tls.crt") (get $old.data "tls.key") }}
{{- else }}
  {{- $serving = genSignedCert $name .Values.tls.extraIPs $names $days $signer }}
{{- end }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "fleetgate.metadata" (list $ "-tls") | nindent 2 }}
  annotations:
    checksum/request: {{ quote $request }}
type: kubernetes.io/tls
data:
  tls.crt: {{ b64enc $serving.Cert }}
  tls.key: {{ b64enc $serving.Key }}
  ca.crt: {{ b64enc $bundle }}
{{- include "fleetgate.caBundle" (list $ $bundle) }}
{{- end }}
