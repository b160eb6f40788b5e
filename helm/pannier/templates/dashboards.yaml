{{- if and .Values.dashboards.enabled (include "chart.isEnabled" $) }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "chart.metadata" (list . "dashboards") | nindent 2 }}
    {{- with .Values.dashboards.labels }}{{ toYaml . | nindent 4 }}{{ end }}
  annotations: {{ toJson .Values.dashboards.annotations }}
data:
  {{- (.Files.Glob "dashboards/*.json").AsConfig | nindent 2 }}
{{- end }}
