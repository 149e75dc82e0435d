# yaml-language-server: $schema=schema.json
# With no management cluster: clusters from files, and callers from a token file.
apiVersion: fleetgate.dev/v1
kind: ProxyConfig
listen: 127.0.0.1:8443
tls: {certFile: tls.crt, keyFile: tls.key} # relative to this file
authentication:
  tokenFile: tokens.csv # lines of: token,user,uid,"group1,group2"
authorization:
  allowGroups: [operators]
sources:
  file:
  - {name: prod, path: clusters/prod.kubeconfig}
  - {name: workload, path: clusters/workload} # the folder of a mounted Secret
