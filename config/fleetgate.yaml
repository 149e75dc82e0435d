# yaml-language-server: $schema=schema.json
# In a pod of the management cluster, with the rights of rbac.yaml.
apiVersion: fleetgate.dev/v1
kind: ProxyConfig
listen: 0.0.0.0:8443
adminListen: 0.0.0.0:8080
tls:
  certFile: /etc/fleetgate/tls/tls.crt
  keyFile: /etc/fleetgate/tls/tls.key
# Sveltos enrols the management cluster itself, and a grant on that reaches every Secret.
serveManagementCluster: false
sources:
  capi: {}
  sveltos: {}
  kubermatic: {}
  argocd: {}
  secret: [{}] # Secrets labelled fleetgate.dev/cluster=true
documentCache: {}
log:
  format: json
