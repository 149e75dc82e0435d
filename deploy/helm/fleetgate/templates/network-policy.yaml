{{- with .Values.networkPolicy }}
{{- if .enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "fleetgate.metadata" (list $ "") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "fleetgate.selector" $ | nindent 6 }}
  policyTypes: [Ingress, Egress]
  ingress:
  - ports: [{port: 8443}]
    {{- with .callers }}
    from:
    {{- toYaml . | nindent 4 }}
    {{- if include "fleetgate.publish.enabled" $ }}
    - podSelector:
        matchLabels:
          {{- include "fleetgate.publish.selector" $ | nindent 10 }}
    {{- end }}
    {{- end }}
  {{- $replicas := dict "podSelector" (dict "matchLabels" (include "fleetgate.selector" $ | fromYaml)) }}
  {{- if ($.Values.agents).enabled }}
  - ports: [{port: 8444}]
    {{- with .agents }}
    from:
    {{- append . $replicas | toYaml | nindent 4 }}
    {{- end }}
  {{- end }}
  {{- with .scrapers }}
  - ports: [{port: 8080}]
    from:
    {{- toYaml . | nindent 4 }}
  {{- end }}
  {{- /* Allowing all in so many words keeps it working in a namespace that denies by default. */}}
  egress:
  {{- .egress | default (list dict) | toYaml | nindent 2 }}
  {{- if and .egress ($.Values.agents).enabled }}
  - ports: [{port: 8444}]
    to:
    {{- list $replicas | toYaml | nindent 4 }}
  {{- end }}
{{- end }}
{{- end }}
