# yaml-language-server: $schema=schema.json
# Managers that have no source of their own. Keep the entries that you need: the first that
# matches a Secret wins, and the cluster's id is secret/{namespace}/{Secret name}. Each entry lists
# the namespaces that you trust to add clusters, or ["*"] for all.
apiVersion: fleetgate.dev/v1
kind: ProxyConfig
tls:
  certFile: /etc/fleetgate/tls/tls.crt
  keyFile: /etc/fleetgate/tls/tls.key
sources:
  secret:
  # multicluster-runtime
  - namespaces: [team-a]
    labelSelector: sigs.k8s.io/multicluster-runtime-kubeconfig=true
    keys: [kubeconfig]

  # vCluster. Its kubeconfig names localhost, so the server is built from name and namespace.
  - namespaces: [team-a]
    namePattern: vc-{name}
    excludeNamePattern: vc-config-*
    keys: [config]
    server: https://{name}.{namespace}.svc
    tlsServerName: localhost

  # Kamaji (admin.svc, admin.conf) and HyperShift (kubeconfig)
  - namespaces: [team-a]
    namePattern: "*-admin-kubeconfig"
    excludeNamePattern: service-network-admin-kubeconfig
    keys: [admin.svc, admin.conf, kubeconfig]

  # k0smotron control planes behind a tunnel, which their Cluster API Secret cannot reach
  - namespaces: [team-a]
    namePattern: "*-tunneled-kubeconfig"
  - namespaces: [team-a]
    namePattern: "*-proxied-kubeconfig"

  # Flux, Rancher Fleet, k0smotron and Crossplane let you name the Secret, so label it
  # fleetgate.dev/cluster=true. Their keys (value, value.yaml, kubeconfig) are well known.
  - namespaces: [team-a]
