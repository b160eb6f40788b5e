{{/* What an application's chart includes. Each takes the chart's root context. With
`enabled: false`, all but `pannier.env` are empty. */}}

{{/* A whole manifest. */}}
{{- define "pannier.configMap" -}}
{{- if include "pannier.isEnabled" . -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "pannier.name" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    app.kubernetes.io/name: pannier
    app.kubernetes.io/instance: {{ .Release.Name | quote }}
    app.kubernetes.io/managed-by: {{ .Release.Service }}
data:
  pannier.yaml: |
    {{- include "pannier.settings" . | nindent 4 }}
{{- end }}
{{- end }}

{{/* Under the pod's `labels`. */}}
{{- define "pannier.labels" -}}
{{- if include "pannier.isEnabled" . -}}
pannier/fleet: {{ include "pannier.fleet" . | quote }}
{{- end }}
{{- end }}

{{/* First under `initContainers`. Empty unless the sidecar is native. */}}
{{- define "pannier.initContainers" -}}
{{- if and (include "pannier.isEnabled" .) (include "pannier.isNative" .) }}
{{- set (include "pannier.container" . | fromYaml) "restartPolicy" "Always" | list | toYaml }}
{{- end }}
{{- end }}

{{/*
First under `containers`. Empty if the sidecar is native. The kubelet starts the next container
only when postStart has returned, and sends SIGTERM only when preStop has.
*/}}
{{- define "pannier.containers" -}}
{{- if and (include "pannier.isEnabled" .) (not (include "pannier.isNative" .)) }}
{{- $values := include "pannier.values" . | fromYaml }}
{{- $wait := printf "until [ -S %s ]; do sleep 0.1; done" (include "pannier.socket" .) }}
{{- $lifecycle := dict
  "postStart" (dict "exec" (dict "command" (list "sh" "-c" $wait)))
  "preStop" (dict "exec" (dict "command" (list "sleep" (toString $values.stopDelaySeconds)))) }}
{{- set (include "pannier.container" . | fromYaml) "lifecycle" $lifecycle | list | toYaml }}
{{- end }}
{{- end }}

{{/* Under the pod's `volumes`. */}}
{{- define "pannier.volumes" -}}
{{- if include "pannier.isEnabled" . }}
{{- include "pannier.volumesWith" (list . (dict "configMap" (dict "name" (include "pannier.name" .)))) }}
{{- end }}
{{- end }}

{{/* Under the application container's `env`. */}}
{{- define "pannier.env" -}}
{{- $isEnabled := include "pannier.isEnabled" . | empty | not -}}
- name: PANNIER_ADDRESS
  value: {{ ternary (printf "unix://%s" (include "pannier.socket" .)) (quote "off") $isEnabled }}
{{- with include (ternary "pannier.proxyAddress" "pannier.directAddress" $isEnabled) . }}
- name: PANNIER_REDIS_PROXY_ADDRESS
  value: {{ quote . }}
{{- end }}
{{- end }}

{{/* Under the application container's `volumeMounts`. */}}
{{- define "pannier.volumeMounts" -}}
{{- if include "pannier.isEnabled" . -}}
- name: pannier-run
  mountPath: {{ include "pannier.socket" . | dir }}
  readOnly: true
{{- end }}
{{- end }}
