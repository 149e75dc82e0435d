{{- $agentsSecret := and (.Values.agents).enabled (.Values.agents).existingSecret -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "fleetgate.metadata" (list $ "") | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  minReadySeconds: 5
  strategy:
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  selector:
    matchLabels:
      {{- include "fleetgate.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "fleetgate.ownLabels" . | fromYaml) .Values.podLabels (.Values.commonLabels | default dict) | toYaml | nindent 8 }}
      annotations:
        {{- /* The configuration is read only at start. */}}
        checksum/config: {{ include "fleetgate.config" . | sha256sum | quote }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      serviceAccountName: {{ include "fleetgate.serviceAccount" . | quote }}
      automountServiceAccountToken: true
      enableServiceLinks: false
      {{- /* A second for sessions to hear why they end, two to flush the audit log, and two to spare. */}}
      terminationGracePeriodSeconds: {{ add .Values.shutdown.delaySeconds .Values.shutdown.timeoutSeconds 1 2 2 }}
      securityContext:
        {{- toYaml .Values.podSecurityContext | nindent 8 }}
      {{- with .Values.initContainers }}
      initContainers:
      {{- toYaml . | nindent 6 }}
      {{- end }}
      containers:
      - name: fleetgate
        {{- include "fleetgate.image" . | nindent 8 }}
        args: [serve, --config, /etc/fleetgate/config/fleetgate.yaml]
        {{- /* These are variables and not keys, so that an old pod that restarts during a roll can still read the configuration. */}}
        {{- $own := list }}
        {{- if not (hasKey .Values.config "installationId") }}
          {{- $own = append $own (dict "name" "FLEETGATE_INSTALLATION_ID" "value" (print .Release.Namespace "/" (include "fleetgate.name" .))) }}
        {{- end }}
        {{- if include "fleetgate.hasLocks" . }}
          {{- $own = append $own (dict "name" "FLEETGATE_LOCKS_NAMESPACE" "value" .Release.Namespace) }}
        {{- end }}
        {{- with concat $own (.Values.extraEnv | default list) }}
        env:
          {{- toYaml . | nindent 8 }}
        {{- end }}
        ports:
        - {name: https, containerPort: 8443}
        - {name: admin, containerPort: 8080}
        {{- if (.Values.agents).enabled }}
        - {name: agents, containerPort: 8444}
        {{- end }}
        readinessProbe:
          httpGet: {path: /readyz, port: admin}
          periodSeconds: 5
          timeoutSeconds: 5
        {{- /* Patient, since a restart cuts every stream. */}}
        livenessProbe:
          httpGet: {path: /livez, port: admin}
          timeoutSeconds: 5
          failureThreshold: 6
        terminationMessagePolicy: FallbackToLogsOnError
        resources:
          {{- toYaml .Values.resources | nindent 10 }}
        securityContext:
          {{- toYaml .Values.securityContext | nindent 10 }}
        volumeMounts:
        - {name: config, mountPath: /etc/fleetgate/config, readOnly: true}
        - {name: tls, mountPath: /etc/fleetgate/tls, readOnly: true}
        {{- if $agentsSecret }}
        - {name: agents-tls, mountPath: /etc/fleetgate/agents-tls, readOnly: true}
        {{- end }}
        {{- with .Values.extraVolumeMounts }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      volumes:
      - name: config
        configMap:
          name: {{ include "fleetgate.name" . }}
      - name: tls
        secret:
          secretName: {{ include "fleetgate.tlsSecret" . | quote }}
          {{- /* An existing Secret may hold more, such as its CA's key. */}}
          items:
          - {key: tls.crt, path: tls.crt}
          - {key: tls.key, path: tls.key}
      {{- with $agentsSecret }}
      - name: agents-tls
        secret:
          secretName: {{ quote . }}
          items:
          - {key: tls.crt, path: tls.crt}
          - {key: tls.key, path: tls.key}
      {{- end }}
      {{- with .Values.extraVolumes }}
      {{- toYaml . | nindent 6 }}
      {{- end }}
      {{- with .Values.topologySpreadConstraints }}
      {{- $selector := dict "matchLabels" (include "fleetgate.selector" $ | fromYaml) }}
      topologySpreadConstraints:
      {{- range . }}
      {{- /* Old pods must not count, or a roll ends with the new ones side by side. */}}
      - {{ merge (dict) . (dict "labelSelector" $selector "matchLabelKeys" (list "pod-template-hash")) | toYaml | indent 8 | trim }}
      {{- end }}
      {{- end }}
      {{- include "fleetgate.placement" . | nindent 6 }}
