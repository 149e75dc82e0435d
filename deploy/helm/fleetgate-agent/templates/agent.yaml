{{- $name := contains "fleetgate-agent" .Release.Name | ternary .Release.Name (print .Release.Name "-fleetgate-agent") | trunc 63 | trimSuffix "-" }}
{{- $selector := dict "app.kubernetes.io/name" "fleetgate-agent" "app.kubernetes.io/instance" .Release.Name }}
{{- $labels := merge (dict "app.kubernetes.io/version" .Chart.AppVersion "app.kubernetes.io/managed-by" .Release.Service) $selector .Values.commonLabels }}
{{- $metadata := dict "name" $name "namespace" .Release.Namespace "labels" $labels | toYaml | indent 2 }}
{{- if eq (empty .Values.token) (empty .Values.existingSecret) }}
  {{- fail "set either token or existingSecret" }}
{{- end }}
{{- with .Values.token }}
---
apiVersion: v1
kind: Secret
metadata:
{{ $metadata }}
data:
  token: {{ b64enc . }}
{{- end }}
{{- with .Values.certificateAuthority }}
---
apiVersion: v1
kind: ConfigMap
metadata:
{{ $metadata }}
data:
  ca.crt: {{ quote . }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
{{ $metadata }}
spec:
  replicas: {{ .Values.replicas }}
  strategy:
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  selector:
    matchLabels:
      {{- toYaml $selector | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (dict) $labels .Values.podLabels | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        {{- toYaml .Values.podSecurityContext | nindent 8 }}
      containers:
      - name: agent
        {{- with .Values.image }}
        image: "{{ .repository }}{{ if .digest }}@{{ .digest }}{{ else }}:{{ .tag | default $.Chart.AppVersion }}{{ end }}"
        imagePullPolicy: {{ .pullPolicy }}
        {{- end }}
        args:
        - agent
        - {{ print "--server=" (required "server is needed" .Values.server) | quote }}
        - {{ print "--cluster=" (required "cluster is needed" .Values.cluster) | quote }}
        - --token-file=/etc/fleetgate-agent/token
        - --admin-listen={{ .Values.listenAddress | replace "::" "[::]" }}:8080
        {{- if .Values.certificateAuthority }}
        - --certificate-authority=/etc/fleetgate-agent/ca.crt
        {{- end }}
        {{- with .Values.target }}
        - {{ print "--target=" . | quote }}
        {{- end }}
        {{- with .Values.extraEnv }}
        env:
          {{- toYaml . | nindent 8 }}
        {{- end }}
        ports:
        - {name: admin, containerPort: 8080}
        readinessProbe:
          httpGet: {path: /readyz, port: admin}
          periodSeconds: 5
        terminationMessagePolicy: FallbackToLogsOnError
        resources:
          {{- toYaml .Values.resources | nindent 10 }}
        securityContext:
          {{- toYaml .Values.securityContext | nindent 10 }}
        volumeMounts:
        - {name: files, mountPath: /etc/fleetgate-agent, readOnly: true}
      volumes:
      - name: files
        projected:
          sources:
          - secret:
              name: {{ .Values.existingSecret | default $name | quote }}
              items: [{key: token, path: token}]
          {{- if .Values.certificateAuthority }}
          - configMap:
              name: {{ $name }}
          {{- end }}
      topologySpreadConstraints:
      - topologyKey: kubernetes.io/hostname
        maxSkew: 1
        whenUnsatisfiable: ScheduleAnyway
        labelSelector:
          matchLabels:
            {{- toYaml $selector | nindent 12 }}
      {{- range $key := list "imagePullSecrets" "priorityClassName" "nodeSelector" "tolerations" "affinity" "dnsPolicy" "dnsConfig" "hostAliases" }}
      {{- with index $.Values $key }}
      {{- dict $key . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
{{ $metadata }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- toYaml $selector | nindent 6 }}
