{{- with .Values.networkPolicy }}
{{- if and .enabled (include "chart.isEnabled" $) }}
{{- if not (kindIs "slice" .appPorts) }}
{{- fail "pannier: a NetworkPolicy closes every port that it does not list. Set `networkPolicy.appPorts` to the application's ports, or to [] if policies of its own open them" }}
{{- end }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "chart.metadata" (list $ "fleet") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "chart.sidecar" (list "labels" $) | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- /* An empty `from` or `ports` would mean "all". */}}
    {{- with .scrapers }}
    - from: {{ toJson . }}
      ports:
        - port: {{ include "chart.sidecar" (list "opsPort" $) }}
    {{- end }}
    {{- with .appPorts }}
    - ports:
        {{- range . }}
        - port: {{ . }}
        {{- end }}
    {{- end }}
{{- end }}
{{- end }}
