apiVersion: v2
name: fleetgate-agent
description: Connects a cluster that accepts no inbound connection to fleetgate
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.27.0-0"
keywords: [proxy, multicluster, tunnel]
