# The URL of the proxy's listener for agents, such as https://hub.example:8444.
server: ""
# The CA of that listener's certificate, in PEM. Empty means the image's system roots.
certificateAuthority: ""
# This cluster's id at the proxy, such as capi/team-a/edge-1.
cluster: ""
# The API server's host:port. Empty means the address that every pod is given.
target: ""

# The token whose hash is in the cluster's annotation fleetgate.dev/agent. Set one of these two.
token: ""
# The name of a Secret that has it under the key `token`.
existingSecret: ""

image:
  repository: fleetgate
  # The default is the chart's appVersion.
  tag: ""
  # Wins over the tag.
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# With two, the cluster stays reachable while a node is drained.
replicas: 2
resources:
  requests:
    cpu: 10m
    memory: 32Mi
  limits:
    memory: 256Mi
# Such as HTTPS_PROXY.
extraEnv: []
# "::" for pods with IPv6 addresses. Only the readiness probe and the metrics are served.
listenAddress: 0.0.0.0

# Added to every object and pod of the chart.
commonLabels: {}
podLabels: {}
podAnnotations: {}
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  seccompProfile:
    type: RuntimeDefault
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]

priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
dnsPolicy: ""
dnsConfig: {}
hostAliases: []
