apiVersion: v1
kind: Service
metadata:
  {{- include "fleetgate.metadata" (list $ "") | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- include "fleetgate.serviceType" .Values.service | nindent 2 }}
  selector:
    {{- include "fleetgate.selector" . | nindent 4 }}
  ports:
  - {name: https, port: {{ .Values.service.port }}, targetPort: https}
---
{{- /* Apart, so that a load balancer never exposes the listener that has no authentication. */}}
apiVersion: v1
kind: Service
metadata:
  {{- include "fleetgate.metadata" (list $ "-admin" (dict "app.kubernetes.io/component" "admin")) | nindent 2 }}
spec:
  clusterIP: None
  selector:
    {{- include "fleetgate.selector" . | nindent 4 }}
  ports:
  - {name: admin, port: 8080, targetPort: admin}
