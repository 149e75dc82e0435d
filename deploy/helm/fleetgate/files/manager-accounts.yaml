# The ServiceAccounts with which each manager calls managed clusters, and its usual namespace.
sveltos:
  namespace: projectsveltos
  accounts:
  - access-manager
  - addon-controller
  - classifier-manager
  - drift-detection-manager
  - event-manager
  - hc-manager
  - mcp-server
  - sc-manager
  - sveltos-agent-manager
  - techsupport-controller
argocd:
  namespace: argocd
  accounts: [argocd-application-controller, argocd-server]
flux:
  namespace: flux-system
  accounts: [helm-controller, kustomize-controller]
