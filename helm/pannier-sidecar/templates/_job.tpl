{{/*
What the pod of a Job or CronJob includes, beside `pannier.labels`, `pannier.env` and
`pannier.volumeMounts`. Each takes the chart's root context, and is empty with `enabled: false`.

Helm runs a `pre-install` hook before the release's ConfigMap exists, and a `pre-upgrade` hook while
it is still the old one. So the pod carries its own settings in an annotation, which it mounts.
*/}}

{{/* Under the pod's `annotations`. */}}
{{- define "pannier.job.annotations" -}}
{{- if include "pannier.isEnabled" . }}
{{- $settings := include "pannier.asJob" (list "pannier.settings" .) }}
{{- /* Log shippers copy annotations, so a header or a query that looks secret is refused too. */}}
{{- $name := `[\w-]*(api[_-]?key|token|secret|password|cookie|authorization)` }}
{{- with regexFind (printf `(?i)"%s":("[^{"]+"|[0-9])|[?&]%s=[^${&"]` $name $name) (fromYaml $settings | toRawJson) }}
{{- fail (printf "pannier: a Job's settings go into its pod's annotations, which logs may copy, and `%s` looks secret. Write ${VARIABLE} and set it from a Secret in `env`" (regexFind `[\w-]+` .)) }}
{{- end -}}
pannier/settings: |
  {{- $settings | nindent 2 }}
{{- end }}
{{- end }}

{{/* Under the pod's `spec`. The kubelet kills the sidecar this long after the work has ended. */}}
{{- define "pannier.job.gracePeriod" -}}
{{- if include "pannier.isEnabled" . -}}
terminationGracePeriodSeconds: {{ add (include "pannier.values" . | fromYaml).job.waitSeconds 10 }}
{{- end }}
{{- end }}

{{/* First under `initContainers`. */}}
{{- define "pannier.job.initContainers" -}}
{{- if include "pannier.isEnabled" . }}
{{- if not (include "pannier.isNative" .) }}
{{- fail "pannier: a Job needs a native sidecar, and so Kubernetes 1.29 or later: an ordinary container would keep it from ever ending" }}
{{- end }}
{{- include "pannier.jobContainer" . | fromYaml | list | toYaml }}
{{- end }}
{{- end }}

{{/* Under the pod's `volumes`. */}}
{{- define "pannier.job.volumes" -}}
{{- if include "pannier.isEnabled" . }}
{{- $file := dict "path" "pannier.yaml" "fieldRef" (dict "fieldPath" "metadata.annotations['pannier/settings']") }}
{{- include "pannier.volumesWith" (list . (dict "downwardAPI" (dict "items" (list $file)))) }}
{{- end }}
{{- end }}

{{/* Variables make it a job's sidecar, so that it can also run from the fleet's own ConfigMap. */}}
{{- define "pannier.jobContainer" -}}
{{- $container := include "pannier.asJob" (list "pannier.container" .) | fromYaml }}
{{- $wait := (include "pannier.values" . | fromYaml).job.waitSeconds | int64 | toString }}
{{- $variables := list (dict "name" "PANNIER__JOB" "value" "true") (dict "name" "PANNIER__SHUTDOWN_GRACE" "value" $wait) }}
{{- range $container.env }}
{{- if not (has .name (list "PANNIER__JOB" "PANNIER__SHUTDOWN_GRACE")) }}{{ $variables = append $variables . }}{{ end }}
{{- end }}
{{- set (set $container "env" $variables) "restartPolicy" "Always" | toYaml }}
{{- end }}

{{/* Takes a template's name and the root context. Calls it with the L1 and resources of `job`. */}}
{{- define "pannier.asJob" -}}
{{- $root := last . }}
{{- $values := include "pannier.values" $root | fromYaml }}
{{- $_ := include "pannier.bytes" (list "job.l1Bytes" $values.job.l1Bytes) }}
{{- $_ = set $values.settings "l1" (dict "max_bytes" $values.job.l1Bytes) }}
{{- $_ = set $values "resources" $values.job.resources }}
{{- include (first .) (dict "Values" (dict "pannier" $values) "Release" $root.Release "Chart" $root.Chart "Capabilities" $root.Capabilities) }}
{{- end }}
