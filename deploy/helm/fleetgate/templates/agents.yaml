{{- if (.Values.agents).enabled }}
{{- $service := .Values.agents.service | default dict }}
apiVersion: v1
kind: Service
metadata:
  {{- include "fleetgate.metadata" (list $ "-agent") | nindent 2 }}
  {{- with $service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- include "fleetgate.serviceType" (merge (dict) $service (dict "type" "LoadBalancer")) | nindent 2 }}
  selector:
    {{- include "fleetgate.selector" . | nindent 4 }}
  ports:
  - {name: agents, port: {{ $service.port | default 8444 }}, targetPort: agents, appProtocol: HTTPS}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "fleetgate.metadata" (list $ "-peers") | nindent 2 }}
spec:
  clusterIP: None
  {{- /* A replica that is draining is not ready, and still has tunnels. */}}
  publishNotReadyAddresses: true
  selector:
    {{- include "fleetgate.selector" . | nindent 4 }}
  ports:
  - {name: agents, port: 8444, targetPort: agents}
{{- end }}
