{{- if and .Values.alerts.enabled (include "chart.isEnabled" $) }}
{{- $fleets := include "chart.monitoredFleets" . | fromJsonArray | join "|" }}
{{- $namespaces := include "chart.monitoredNamespaces" . | fromJsonArray | join "|" }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "chart.metadata" (list . "alerts") | nindent 2 }}
    {{- with .Values.alerts.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  {{- .Files.Get "files/alerts.yaml"
    | replace "$FLEET" (printf "pannier_fleet=~%q, namespace=~%q" (replace "." "[.]" $fleets) $namespaces)
    | replace "$MAX_ORIGIN_SHARE" (toString .Values.alerts.maxOriginShare)
    | replace "$MAX_WRITE_BEHIND_SECONDS" (toString .Values.alerts.maxWriteBehindSeconds)
    | fromYaml | toYaml | nindent 2 }}
{{- end }}
