{{- if include "chart.isEnabled" . }}
{{- /* One container, since an ordinary sidecar would keep a test's pod from ever ending. */}}
{{- $container := include "chart.sidecar" (list "container" . "test") | fromYaml }}
{{- $container = omit $container "args" "ports" "startupProbe" "livenessProbe" }}
{{- $_ := set $container "command" (list "sh" "-ec" (.Files.Get "files/test.sh") "test" "/etc/pannier/pannier.yaml") }}
{{- $settings := dict "name" "TEST_SETTINGS" "value" (include "chart.sidecar" (list "settings" . "test")) }}
{{- $_ = set $container "env" (append $container.env $settings) }}
apiVersion: v1
kind: Pod
metadata:
  {{- include "chart.metadata" (list . "test") | nindent 2 }}
    {{- include "chart.sidecar" (list "labels" . "test") | nindent 4 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  {{- include "chart.podSpec" . | nindent 2 }}
  restartPolicy: Never
  activeDeadlineSeconds: 240
  containers:
    {{- list $container | toYaml | nindent 4 }}
  volumes:
    {{- include "chart.sidecar" (list "volumes" .) | nindent 4 }}
{{- end }}
