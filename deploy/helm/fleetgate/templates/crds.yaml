{{- /* These are templates because Helm never upgrades what is under crds/. */}}
{{- if and (include "fleetgate.hasLocks" .) (dig "crds" true (.Values.locks | default dict)) }}
{{- range .Files.Get "files/crds.yaml" | splitList "\n---\n" }}
{{- $crd := fromYaml . }}
{{- $existing := lookup $crd.apiVersion $crd.kind "" $crd.metadata.name }}
{{- $owner := dig "metadata" "annotations" dict $existing }}
{{- $isOwn := and (eq (get $owner "meta.helm.sh/release-name") $.Release.Name) (eq (get $owner "meta.helm.sh/release-namespace") $.Release.Namespace) }}
{{- /* A second installation in the cluster uses those of the first. */}}
{{- if or (not $existing) $isOwn }}
{{- $_ := set $crd.metadata "labels" (include "fleetgate.labels" $ | fromYaml) }}
{{- /* Deleting a definition would lift every lock. */}}
{{- $_ := set $crd.metadata "annotations" (dict "helm.sh/resource-policy" "keep" "argocd.argoproj.io/sync-options" "Prune=false,Delete=false") }}
---
{{ toYaml $crd }}
{{- end }}
{{- end }}
{{- end }}
