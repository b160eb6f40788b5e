{{- if and .Values.podMonitor.enabled (include "chart.isEnabled" $) }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "chart.metadata" (list . "metrics") | nindent 2 }}
    {{- with .Values.podMonitor.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchExpressions:
      - key: pannier/fleet
        operator: In
        values: {{ include "chart.monitoredFleets" . }}
  namespaceSelector:
    matchNames: {{ include "chart.monitoredNamespaces" . }}
  podMetricsEndpoints:
    - port: pannier-ops
      path: /metrics
      interval: {{ .Values.podMonitor.interval }}
      relabelings:
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_label_pannier_fleet], targetLabel: pannier_fleet}
      # `namespace` stays Kubernetes', by which alerts are routed. Ours arrives as exported_namespace.
      metricRelabelings:
        - {action: replace, sourceLabels: [exported_namespace], targetLabel: cache_namespace}
        - {action: labeldrop, regex: exported_namespace}
{{- end }}
