{{- /* Templates, since Helm never upgrades what is in a chart's crds folder. */}}
{{- range .Files.Get "generated/crds.yaml" | fromYamlArray }}
{{- /* The accounts are bills, and nothing can make them again. */}}
{{- if or $.Values.keepCRDs (eq .spec.names.kind "GPUAccount") }}
  {{- $_ := set .metadata "annotations" (dict "helm.sh/resource-policy" "keep") }}
{{- end }}
---
{{ toYaml . }}
{{- end }}
