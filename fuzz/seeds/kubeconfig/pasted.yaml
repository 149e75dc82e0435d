```yaml
apiVersion: v1
kind: Config
clusters:
- name: c
  cluster: &c
    server:  "https://a"
	extensions: [{name: client.authentication.k8s.io/exec, extension: *c}]
```
