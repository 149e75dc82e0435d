apiVersion: v2
name: fleetgate
description: An authenticating reverse proxy for fleets of Kubernetes clusters
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.27.0-0"
keywords: [proxy, multicluster, cluster-api]
