# yaml-language-server: $schema=schema.json
# Gives Argo CD the production clusters of two teams, and Sveltos those of every team.
# docs/reference/publisher.md explains each key.
apiVersion: fleetgate.dev/v1
kind: PublishConfig
proxy:
  server: https://fleetgate.fleetgate.svc:8443
  caFile: /etc/fleetgate/ca/ca.crt
targets:
- name: gitops
  form: argocd
  intoNamespace: argocd
  sources: [capi]
  namespaces: [team-a, team-b]
  labelSelector: env=prod
  copyLabels: [env, region]
- name: add-ons
  form: sveltos
  intoNamespace: sveltos-clusters
  sources: [capi]
  namespaces: ["*"]
  copyLabels: [env]
lease:
  name: fleetgate-publish
prune:
  after: 10m
  maxPerHour: 5
