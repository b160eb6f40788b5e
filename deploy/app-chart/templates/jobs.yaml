{{- /* Takes the root context and a command. It has no `app` label, so the Service passes it by. */}}
{{- define "shop.jobTemplate" -}}
{{- $root := first . -}}
metadata:
  labels:
    {{- include "pannier.labels" $root | nindent 4 }}
  annotations:
    {{- include "pannier.job.annotations" $root | nindent 4 }}
spec:
  restartPolicy: Never
  {{- include "pannier.job.gracePeriod" $root | nindent 2 }}
  initContainers:
    {{- include "pannier.job.initContainers" $root | nindent 4 }}
  containers:
    - name: shop
      image: {{ $root.Values.image }}
      command: {{ toJson (last .) }}
      env:
        {{- include "pannier.env" $root | nindent 8 }}
      volumeMounts:
        {{- include "pannier.volumeMounts" $root | nindent 8 }}
  volumes:
    {{- include "pannier.job.volumes" $root | nindent 4 }}
{{- end }}

{{- with .Values.migrate }}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $.Release.Name }}-migrate
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  template:
    {{- include "shop.jobTemplate" (list $ .) | nindent 4 }}
{{- end }}

{{- range $name, $job := .Values.cronJobs }}
---
apiVersion: batch/v1
kind: CronJob
metadata:
  name: {{ $.Release.Name }}-{{ $name }}
spec:
  schedule: {{ quote $job.schedule }}
  jobTemplate:
    spec:
      template:
        {{- include "shop.jobTemplate" (list $ $job.command) | nindent 8 }}
{{- end }}
