{{- if include "fleetgate.publish.enabled" . }}
{{- $name := include "fleetgate.publish.name" . }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "fleetgate.publish.metadata" . | nindent 2 }}
{{- if .Values.rbac.create }}
{{- include "fleetgate.rbac" (list $ $name $name (include "fleetgate.publish.grants" .)) }}
{{- end }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "fleetgate.publish.metadata" . | nindent 2 }}
data:
  publish.yaml: |
    {{- include "fleetgate.publish.config" . | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "fleetgate.publish.metadata" . | nindent 2 }}
spec:
  replicas: {{ dig "replicas" 1 .Values.publish }}
  selector:
    matchLabels:
      {{- include "fleetgate.publish.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "fleetgate.publish.labels" . | nindent 8 }}
      annotations:
        checksum/config: {{ include "fleetgate.publish.config" . | sha256sum | quote }}
    spec:
      serviceAccountName: {{ $name }}
      automountServiceAccountToken: true
      enableServiceLinks: false
      securityContext:
        {{- toYaml .Values.podSecurityContext | nindent 8 }}
      containers:
      - name: publish
        {{- include "fleetgate.image" . | nindent 8 }}
        args: [publish, --config, /etc/fleetgate/config/publish.yaml]
        ports:
        - {name: admin, containerPort: 8080}
        readinessProbe:
          httpGet: {path: /readyz, port: admin}
          periodSeconds: 5
          timeoutSeconds: 5
        livenessProbe:
          httpGet: {path: /livez, port: admin}
          timeoutSeconds: 5
          failureThreshold: 6
        terminationMessagePolicy: FallbackToLogsOnError
        {{- with .Values.publish.resources }}
        resources:
          {{- toYaml . | nindent 10 }}
        {{- end }}
        securityContext:
          {{- toYaml .Values.securityContext | nindent 10 }}
        volumeMounts:
        - {name: config, mountPath: /etc/fleetgate/config, readOnly: true}
        - {name: ca, mountPath: /etc/fleetgate/ca, readOnly: true}
        - {name: token, mountPath: /etc/fleetgate/token, readOnly: true}
      volumes:
      - name: config
        configMap:
          name: {{ $name }}
      - name: ca
        configMap:
          name: {{ $name }}-ca
      - name: token
        projected:
          sources:
          - serviceAccountToken:
              path: token
              audience: {{ ((.Values.config.authentication).tokenReview).audiences | default (list "fleetgate") | first | quote }}
      {{- include "fleetgate.placement" . | nindent 6 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  namespace: {{ quote .Release.Namespace }}
  labels:
    {{- /* With these labels, the proxy's ServiceMonitor scrapes it too. */}}
    {{- include "fleetgate.labels" . | nindent 4 }}
    app.kubernetes.io/component: admin
spec:
  clusterIP: None
  selector:
    {{- include "fleetgate.publish.selector" . | nindent 4 }}
  ports:
  - {name: admin, port: 8080, targetPort: admin}
{{- with .Values.networkPolicy }}
{{- if .enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "fleetgate.publish.metadata" $ | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "fleetgate.publish.selector" $ | nindent 6 }}
  policyTypes: [Ingress, Egress]
  {{- with .scrapers }}
  ingress:
  - ports: [{port: 8080}]
    from:
    {{- toYaml . | nindent 4 }}
  {{- end }}
  egress:
  {{- .egress | default (list dict) | toYaml | nindent 2 }}
  - to:
    - podSelector:
        matchLabels:
          {{- include "fleetgate.selector" $ | nindent 10 }}
{{- end }}
{{- end }}
{{- end }}
