# One pod of a Deployment. The benchmark fills in its number, and new random text for each @.
apiVersion: v1
kind: Pod
metadata:
  name: checkout-NUMBER
  namespace: default
  labels: {app.kubernetes.io/name: checkout, app.kubernetes.io/version: 4.12.0, pod-template-hash: "h@", shard: "sSHARD"}
  annotations: {checksum/config: "@@@@", prometheus.io/scrape: "true", prometheus.io/port: "9090"}
  ownerReferences:
  - {apiVersion: apps/v1, kind: ReplicaSet, name: checkout-5d8f7c9b6, uid: 0c6a3c1e-55b0-4d57-9a52-8c1f6e2d7b43, controller: true}
spec:
  nodeName: node-@
  securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001, seccompProfile: {type: RuntimeDefault}}
  containers:
  - name: checkout
    image: example.org/shop/checkout:4.12.0
    args: [--listen=:8080, --metrics=:9090, --config=/etc/checkout/config.yaml, --log-format=json]
    ports: [{name: http, containerPort: 8080}, {name: metrics, containerPort: 9090}]
    env:
    - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
    - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
    - {name: DATABASE_URL, valueFrom: {secretKeyRef: {name: checkout-database, key: url}}}
    - {name: PAYMENTS_ADDRESS, value: "payments.shop.svc:8443"}
    - {name: INSTANCE, value: "i@@"}
    resources: {requests: {cpu: 250m, memory: 256Mi}, limits: {memory: 512Mi}}
    readinessProbe: {httpGet: {path: /readyz, port: http}, periodSeconds: 5}
    livenessProbe: {httpGet: {path: /healthz, port: http}, initialDelaySeconds: 10}
    securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
    volumeMounts: [{name: config, mountPath: /etc/checkout, readOnly: true}, {name: tmp, mountPath: /tmp}]
  - name: mesh
    image: example.org/mesh/sidecar:2.9.1
    args: [proxy, --admin-port=15000, --concurrency=2]
    resources: {requests: {cpu: 50m, memory: 64Mi}, limits: {memory: 128Mi}}
    readinessProbe: {httpGet: {path: /ready, port: 15021}}
  volumes: [{name: config, configMap: {name: checkout-config}}, {name: tmp, emptyDir: {}}]
