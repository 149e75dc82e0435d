# yaml-language-server: $schema=schema.json
# In a pod of the management cluster, with the rights of rbac.yaml.
apiVersion: fleetgate.dev/v1
kind: ProxyConfig
listen: 0.0.0.0:8443
adminListen: 0.0.0.0:8080
tls:
  certFile: /etc/fleetgate/tls/tls.crt
  keyFile: /etc/fleetgate/tls/tls.key
sources:
  capi: {}
  sveltos: {}
  kubermatic: {}
  # Whoever can create a Secret in these namespaces can add a cluster. ["*"] means all.
  argocd: {namespaces: [argocd]}
  secret: [{namespaces: [team-a]}] # Secrets labelled fleetgate.dev/cluster=true
# Needs the definitions in deploy/helm/fleetgate/files/crds.yaml.
locks: {namespace: fleetgate}
log:
  format: json
