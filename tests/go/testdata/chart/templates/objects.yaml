apiVersion: v1
kind: ConfigMap
metadata:
  name: settings
data:
  text: {{ .Values.text }}
---
apiVersion: v1
kind: Service
metadata:
  name: app
spec:
  ports: [{port: 80}]
---
apiVersion: lab.test/v1
kind: Widget
metadata:
  name: app
spec:
  text: {{ .Values.text }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: hook
  annotations:
    helm.sh/hook: post-install,post-upgrade,post-rollback
    helm.sh/hook-delete-policy: hook-succeeded
