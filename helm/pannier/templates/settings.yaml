{{- if include "chart.isEnabled" . }}
{{- /* Checks the container's values even while nothing is injected. */}}
{{- $_ := include "chart.sidecar" (list "container" .) }}
{{ include "chart.sidecar" (list "configMap" .) }}
{{- end }}
