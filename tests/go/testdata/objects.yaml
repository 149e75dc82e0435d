# Objects of the kinds that a new API server has none of, so that reading them returns something.
apiVersion: v1
kind: ConfigMap
metadata: {name: sample, namespace: default}
data: {text: "é\n"}
---
apiVersion: v1
kind: Secret
metadata: {name: sample, namespace: default}
stringData: {text: sample}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: sample, namespace: default}
---
apiVersion: v1
kind: Pod
metadata: {name: sample, namespace: default}
spec: {containers: [{name: main, image: none}]}
---
apiVersion: v1
kind: PodTemplate
metadata: {name: sample, namespace: default}
template: {metadata: {labels: {a: b}}, spec: {containers: [{name: main, image: none}]}}
---
apiVersion: v1
kind: Node
metadata: {name: sample}
---
apiVersion: v1
kind: Service
metadata: {name: sample, namespace: default}
spec: {ports: [{port: 80}]}
---
apiVersion: v1
kind: LimitRange
metadata: {name: sample, namespace: default}
---
apiVersion: v1
kind: ResourceQuota
metadata: {name: sample, namespace: default}
---
apiVersion: v1
kind: ReplicationController
metadata: {name: sample, namespace: default}
spec:
  template: {metadata: {labels: {a: b}}, spec: {containers: [{name: main, image: none}]}}
---
apiVersion: v1
kind: PersistentVolume
metadata: {name: sample}
spec: {capacity: {storage: 1Gi}, accessModes: [ReadWriteOnce], hostPath: {path: /none}}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: sample, namespace: default}
spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}
---
apiVersion: v1
kind: Event
metadata: {name: sample, namespace: default}
involvedObject: {kind: Pod, name: sample, namespace: default}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: sample, namespace: default}
spec:
  selector: {matchLabels: {a: b}}
  template: {metadata: {labels: {a: b}}, spec: {containers: [{name: main, image: none}]}}
---
apiVersion: apps/v1
kind: ReplicaSet
metadata: {name: sample, namespace: default}
spec:
  selector: {matchLabels: {a: b}}
  template: {metadata: {labels: {a: b}}, spec: {containers: [{name: main, image: none}]}}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: sample, namespace: default}
spec:
  selector: {matchLabels: {a: b}}
  template: {metadata: {labels: {a: b}}, spec: {containers: [{name: main, image: none}]}}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: sample, namespace: default}
spec:
  selector: {matchLabels: {a: b}}
  template: {metadata: {labels: {a: b}}, spec: {containers: [{name: main, image: none}]}}
---
apiVersion: apps/v1
kind: ControllerRevision
metadata: {name: sample, namespace: default}
data: {a: b}
revision: 1
---
apiVersion: batch/v1
kind: Job
metadata: {name: sample, namespace: default}
spec: {template: {spec: {restartPolicy: Never, containers: [{name: main, image: none}]}}}
---
apiVersion: batch/v1
kind: CronJob
metadata: {name: sample, namespace: default}
spec:
  schedule: "@daily"
  jobTemplate: {spec: {template: {spec: {restartPolicy: Never, containers: [{name: main, image: none}]}}}}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {name: sample, namespace: default}
spec: {maxReplicas: 2, scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: sample}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: sample, namespace: default}
spec: {minAvailable: 1}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {name: sample, namespace: default}
spec: {defaultBackend: {service: {name: sample, port: {number: 80}}}}
---
apiVersion: networking.k8s.io/v1
kind: IngressClass
metadata: {name: sample}
spec: {controller: lab.test/none}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: sample, namespace: default}
spec: {podSelector: {}}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: sample, namespace: default}
addressType: IPv4
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata: {name: sample}
provisioner: lab.test/none
---
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata: {name: sample}
spec: {attachRequired: false}
---
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata: {name: sample}
handler: none
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata: {name: sample}
spec: {}
