# yaml-language-server: $schema=schema.json
# Which namespaces may use which of fleetgate's identities, and for which servers.
apiVersion: fleetgate.dev/v1
kind: ProxyConfig
tls: {certFile: /etc/fleetgate/tls/tls.crt, keyFile: /etc/fleetgate/tls/tls.key}
sources:
  capi: {}
  sveltos: {}
  argocd: {namespaces: [team-a, team-b]}
  secret: [{namespaces: [edge]}]
credentials:
  allow:
  - namespaces: [team-a]
    servers: ["https://*.eu-west-1.eks.amazonaws.com"]
    aws: {roleARN: "arn:aws:iam::111122223333:role/team-a"}   # or {} for the pod's own identity
  - namespaces: [team-b]
    servers: ["https://prod-1.hcp.westeurope.azmk8s.io"]
    azure: {tenantID: 00000000-0000-0000-0000-000000000001, clientID: 00000000-0000-0000-0000-000000000002}
  - namespaces: [platform]
    sources: [sveltos]   # optional
    servers: ["https://203.0.113.7"]
    gcp: {}
  - namespaces: [edge]
    servers: ["https://*.edge.example:6443"]
    exec: {command: /plugins/login, args: [token], env: {REALM: edge}}
