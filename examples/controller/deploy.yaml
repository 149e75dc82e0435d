apiVersion: v1
kind: Namespace
metadata: {name: cluster-identity}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: cluster-identity, namespace: cluster-identity}
---
# These rules name fleetgate's API groups only, so they allow nothing in the management cluster itself.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: cluster-identity}
rules:
- apiGroups: [capi.fleetgate.dev, secret.fleetgate.dev]
  resources: [clusters]
  verbs: [use]
- apiGroups: [capi.fleetgate.dev, secret.fleetgate.dev]
  resources: [namespaces, configmaps]
  verbs: [list, watch]
- apiGroups: [capi.fleetgate.dev, secret.fleetgate.dev]
  resources: [configmaps]
  verbs: [create, patch]
---
# A RoleBinding in its place gives the controller only the clusters of that namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: cluster-identity}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: cluster-identity}
subjects: [{kind: ServiceAccount, name: cluster-identity, namespace: cluster-identity}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: cluster-identity, namespace: cluster-identity}
spec:
  selector:
    matchLabels: {app: cluster-identity}
  template:
    metadata:
      labels: {app: cluster-identity}
    spec:
      serviceAccountName: cluster-identity
      # The controller never calls the management cluster, so it needs no token for it.
      automountServiceAccountToken: false
      containers:
      - name: controller
        image: localhost/cluster-identity:1
        args: ["--server=https://fleetgate.fleetgate.svc:8443"]
        volumeMounts:
        - {name: fleetgate, mountPath: /var/run/fleetgate, readOnly: true}
        securityContext:
          runAsNonRoot: true
          runAsUser: 65532
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities: {drop: [ALL]}
          seccompProfile: {type: RuntimeDefault}
      volumes:
      - name: fleetgate
        projected:
          sources:
          - configMap: {name: fleetgate-ca}
          - serviceAccountToken: {path: token, audience: fleetgate}
