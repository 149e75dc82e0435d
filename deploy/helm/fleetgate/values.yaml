image:
  repository: fleetgate
  # The default is the chart's appVersion.
  tag: ""
  # Wins over the tag.
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The start of every object's name. The default is the release's name, with "-fleetgate" if it lacks that.
fullnameOverride: ""
# Added to every object and pod of the chart.
commonLabels: {}

# Required: the namespaces that hold your clusters' objects, or ["*"] for all. Whoever can create a Secret
# in one can add a cluster to the fleet. Every source, and fleetgate's own RBAC, is confined to them.
namespaces: []

# Each takes `namespaces` and `labelSelector`, as in docs/reference/configuration.md.
sources:
  capi:
    enabled: true
  sveltos:
    enabled: true
  # Also takes `allowServerAnnotations`.
  argocd:
    enabled: true
  # Also takes `seedSecretNamespaces` and `preferAdminKubeconfig`. Its Clusters are cluster-scoped, so
  # `namespaces` cannot confine its RBAC.
  kubermatic:
    enabled: false
  secret:
    enabled: true
    # An empty entry selects Secrets labelled fleetgate.dev/cluster=true.
    entries: [{}]
  # Entries of {name, path}, for paths from extraVolumeMounts.
  file: []

hostRouting:
  # Serves each cluster at {label}.{domain} too, and adds *.{domain} to the certificate.
  domain: ""

# The listener for clusters that dial out through an agent.
agents:
  enabled: false
  # The name of a Secret with tls.crt and tls.key for this listener alone. Without one it has the
  # serving certificate, so add the name that agents dial to tls.extraNames.
  existingSecret: ""
  service:
    type: LoadBalancer
    port: 8444
    annotations: {}
    loadBalancerSourceRanges: []
    loadBalancerClass: ""
    externalTrafficPolicy: ""

events:
  # Events on each cluster's object when its state changes.
  enabled: true

# Locks and DeletionBudgets, as in docs/guides/incident.md. Those in the release's namespace cover the fleet.
locks:
  enabled: true
  # Install and upgrade their definitions, unless something else has installed them.
  crds: true

register:
  # Where fleetgate may patch Secrets, to renew the tokens of `fleetgate register`. RBAC cannot narrow
  # that to those Secrets, so prefer a namespace of their own.
  namespaces: []

# Any other key of a ProxyConfig, such as identity, limits, audit or tls.clientCAFile.
config:
  log:
    format: json

tls:
  # generated, certManager or existingSecret. `generated` reads the cluster to keep its CA, so it
  # fails under `helm template` and Argo CD. docs/guides/install.md has the values for those.
  mode: generated
  # The chart's own CAs, by number, and the one that signs. There are two only while one replaces the other.
  authorities: [1]
  signer: 1
  # In the certificate, beside localhost and the Service's names.
  extraNames: []
  extraIPs: []
  certManager:
    # {name, kind} of your own issuer. Without one, cert-manager makes the chart's own CAs.
    issuerRef: {}
    duration: 2160h
  # The name of a Secret with tls.crt and tls.key.
  existingSecret: ""

# What callers trust: the ConfigMap {name}-ca, with the key ca.crt.
caBundle:
  # CA certificates. Generated CAs are in the bundle without this.
  pem: ""
  # Namespaces that get the ConfigMap, beside the release's. They must exist.
  namespaces: []
  # In place of that list, trust-manager puts it in every namespace that matches.
  trustManager:
    enabled: false
    namespaceSelector: {}

rbac:
  # fleetgate's own rights.
  create: true

# ClusterRoles to bind callers to. The chart binds only the `managers`.
callerRoles:
  create: true
  # More for {name}-view to read, such as certificates.cert-manager.io.
  extraViewResources: []

# Binds a manager's ServiceAccounts to {name}-admin. Each also takes `namespace` and `serviceAccounts`
# in place of those in files/manager-accounts.yaml, another `clusterRole`, and `clusterNamespaces`: the
# namespaces whose clusters it gets. The default for that is `namespaces`. A binding only adds rights, and a
# stock Argo CD or Flux has the whole fleet without one.
managers:
  sveltos:
    enabled: false
  argocd:
    enabled: false
  flux:
    enabled: false

# A Deployment that keeps a pointer for each cluster, as in docs/guides/publish.md. It shares the proxy's image,
# security contexts and placement, and not its `podLabels`, `podAnnotations` or `extra` values.
publish:
  enabled: false
  targets: []
  # `after` and `maxPerHour`.
  prune: {}
  # One writes, and any others stand by.
  replicas: 1
  resources:
    requests:
      cpu: 50m
      memory: 64Mi
    limits:
      memory: 512Mi

serviceAccount:
  create: true
  name: ""
  annotations: {}

replicas: 2
# Data-path threads. Each has its own connections to every cluster, so the node's size must not decide this.
threads: 2
# No CPU limit: `threads` bounds the use, and throttling would stall every request.
resources:
  requests:
    cpu: 500m
    memory: 256Mi
  limits:
    # Half of this is the default of config.limits.memoryBudget.
    memory: 1Gi

autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 6
  # Percent of the CPU request.
  targetCPUUtilization: 80

podDisruptionBudget:
  enabled: true
  maxUnavailable: 1

# The pod's grace period is computed from these.
shutdown:
  # Serve on while the Service's endpoints catch up.
  delaySeconds: 5
  # Then end watches over this period,
  drainSeconds: 5
  # and give other requests this long.
  timeoutSeconds: 20

service:
  type: ClusterIP
  port: 8443
  annotations: {}
  # These two apply to the type LoadBalancer.
  loadBalancerSourceRanges: []
  loadBalancerClass: ""
  # Cluster or Local, for the types LoadBalancer and NodePort.
  externalTrafficPolicy: ""
# "::" for pods with IPv6 addresses.
listenAddress: 0.0.0.0
clusterDomain: cluster.local

networkPolicy:
  enabled: true
  # Peers that may reach the proxy, which authenticates them. Empty admits all.
  callers: []
  # Peers that may reach the listener for agents, which authenticates them. Empty admits all.
  agents: []
  # Peers that may reach the admin listener, which does not. Empty admits none.
  scrapers:
  - namespaceSelector:
      matchLabels:
        kubernetes.io/metadata.name: monitoring
  # Empty leaves egress open. Rules must allow DNS, the management API server and every cluster.
  egress: []

serviceMonitor:
  enabled: false
  labels: {}
  interval: 30s
  metricRelabelings: []

prometheusRule:
  enabled: false
  labels: {}
  # Added to every alert, for routing.
  alertLabels: {}
  # Names of alerts to leave out.
  disabled: []

dashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"
  annotations: {}

podLabels: {}
podAnnotations: {}
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  seccompProfile:
    type: RuntimeDefault
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]

extraEnv: []
extraVolumes: []
extraVolumeMounts: []
# Such as one that copies an exec plugin into one of extraVolumes.
initContainers: []
# More objects for the release, each as YAML or as a string. Both may use templates.
extraObjects: []

priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
dnsPolicy: ""
dnsConfig: {}
hostAliases: []
# The chart adds the selector.
topologySpreadConstraints:
- {topologyKey: kubernetes.io/hostname, maxSkew: 1, whenUnsatisfiable: ScheduleAnyway}
- {topologyKey: topology.kubernetes.io/zone, maxSkew: 1, whenUnsatisfiable: ScheduleAnyway}
