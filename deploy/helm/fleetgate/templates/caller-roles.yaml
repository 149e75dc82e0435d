{{- if .Values.callerRoles.create }}
{{- $groups := list }}
{{- range include "fleetgate.sourceNames" . | fromYamlArray }}
  {{- $groups = append $groups (print . ".fleetgate.dev") }}
{{- end }}
{{- $read := list "get" "list" "watch" }}
{{- /* RBAC cannot say "all but Secrets". */}}
{{- $viewable := concat (.Files.Get "files/view-resources.yaml" | fromYamlArray) .Values.callerRoles.extraViewResources }}
{{- $roles := dict
  "use" dict
  "view" (dict "resources" $viewable "verbs" $read)
  "view-with-secrets" (dict "resources" (list "*") "verbs" $read)
  "admin" (dict "resources" (list "*") "verbs" (list "*"))
}}

{{- /* No aggregation labels: they would hand the fleet to everyone who has view, edit or admin. */}}
{{- range $role, $rule := $roles }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "fleetgate.name" $ }}-{{ $role }}
  labels:
    {{- include "fleetgate.labels" $ | nindent 4 }}
rules:
- apiGroups: {{ toJson $groups }}
  resources: [clusters]
  verbs: [use]
{{- with $rule }}
- apiGroups: {{ toJson $groups }}
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{- if include "fleetgate.hasLocks" . }}
---
# For `fleetgate lock`, `unlock`, `locks` and `approve`. It reaches no cluster.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "fleetgate.name" $ }}-lock
  labels:
    {{- include "fleetgate.labels" $ | nindent 4 }}
rules:
- apiGroups: [fleetgate.dev]
  resources: [locks, deletionbudgets]
  verbs: [get, list, watch, create, update, patch, delete]
{{- end }}
{{- end }}
