{{/*
Calls one of the library's templates with this chart's top-level values. Takes the template's name,
the root context and, for a fleet apart, that fleet's name.

The example and the test are fleets apart. They share only the connections to Redis: as members of
the real fleet they could be elected for chores whose origins they cannot reach.
*/}}
{{- define "chart.sidecar" -}}
{{- $root := index . 1 }}
{{- $values := index $root.Values "pannier-sidecar" | deepCopy }}
{{- $values = mergeOverwrite $values (omit $root.Values "pannier-sidecar" | deepCopy) }}
{{- $context := dict "Values" (dict "pannier" $values) "Release" $root.Release "Chart" $root.Chart "Capabilities" $root.Capabilities }}
{{- $redis := ($values.settings | default dict).redis | default dict }}
{{- if $root.Values.devRedis.enabled }}
{{- if or $values.redis.url $values.redis.existingSecret $redis.url }}
{{- fail "pannier: set either `devRedis.enabled` or a Redis of your own, not both" }}
{{- end }}
{{- $_ := set $values.redis "url" (printf "redis://%s.%s.svc:6379" (include "chart.name" (list $root "redis")) $root.Release.Namespace) }}
{{- end }}
{{- range slice . 2 }}
{{- $_ := set $redis "key_prefix" (printf "%s:%s" ($redis.key_prefix | default "pannier") .) }}
{{- $_ = set $values "settings" (dict "redis" $redis "redis_proxy" ($values.settings | default dict).redis_proxy "l1" (dict "max_bytes" "16MiB")) }}
{{- $_ = set $values "fleet" (include "chart.suffixed" (list (include "pannier.fleet" $context) .)) }}
{{- $_ = set $context "Release" (dict "Name" (include "chart.name" (list $root .)) "Namespace" $root.Release.Namespace "Service" $root.Release.Service) }}
{{- end }}
{{- include (printf "pannier.%s" (first .)) $context }}
{{- end }}

{{/* With `enabled: false`, all that is left is injection's variables. */}}
{{- define "chart.isEnabled" -}}
{{- include "chart.sidecar" (list "isEnabled" .) }}
{{- end }}

{{/* Takes the root context and a component. */}}
{{- define "chart.name" -}}
{{- include "chart.suffixed" (list (include "pannier.name" (first .)) (last .)) }}
{{- end }}

{{/* Takes a name and a suffix, and keeps to the 63 characters of a Service or a label. */}}
{{- define "chart.suffixed" -}}
{{- first . | trunc (sub 62 (len (last .)) | int) | trimSuffix "-" }}-{{ last . }}
{{- end }}

{{/* Takes the root context and a component. */}}
{{- define "chart.selector" -}}
app.kubernetes.io/name: pannier
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* Takes the root context and a component. Ends inside `labels`, so that more can follow. */}}
{{- define "chart.metadata" -}}
name: {{ include "chart.name" . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- include "chart.selector" . | nindent 2 }}
  app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end }}

{{/* What every pod of this chart has in its spec. */}}
{{- define "chart.podSpec" -}}
automountServiceAccountToken: false
enableServiceLinks: false
{{- with .Values.imagePullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- end }}

{{/* The values of `pannier/fleet` that this release monitors, as JSON. */}}
{{- define "chart.monitoredFleets" -}}
{{- $fleets := list (include "chart.sidecar" (list "fleet" .)) }}
{{- if .Values.example.enabled }}
{{- $fleets = append $fleets (include "chart.sidecar" (list "fleet" . "example")) }}
{{- end }}
{{- toJson $fleets }}
{{- end }}

{{- define "chart.monitoredNamespaces" -}}
{{- .Values.podMonitor.namespaces | default (list .Release.Namespace) | toJson }}
{{- end }}

{{/* Any value as a CEL literal. CEL wants one type throughout a list or a map, hence dyn(). */}}
{{- define "chart.cel" -}}
{{- $items := list }}
{{- if kindIs "map" . }}
{{- range $name, $value := . }}
{{- $items = append $items (printf "%s: dyn(%s)" (toJson $name) (include "chart.cel" $value)) }}
{{- end }}
{{- printf "{%s}" (join ", " $items) }}
{{- else if kindIs "slice" . }}
{{- range . }}{{ $items = append $items (printf "dyn(%s)" (include "chart.cel" .)) }}{{ end }}
{{- printf "[%s]" (join ", " $items) }}
{{- else }}
{{- toJson . }}
{{- end }}
{{- end }}
