{{/* This chart's values, under the alias `pannier` or under the chart's own name, with its profile's settings. */}}
{{- define "pannier.values" -}}
{{- $unaliased := index .Values "pannier-sidecar" }}
{{- if and $unaliased .Values.pannier }}
{{- fail "pannier: to keep its values under `pannier`, give the pannier-sidecar dependency `alias: pannier`" }}
{{- end }}
{{- $values := .Values.pannier | default $unaliased | deepCopy }}
{{- $settings := $values.settings | default dict }}
{{- range $group, $defaults := include "pannier.profile" $values.profile | fromYaml }}
{{- $_ := set $settings $group (mergeOverwrite $defaults (get $settings $group | default dict)) }}
{{- end }}
{{- set $values "settings" $settings | toYaml }}
{{- end }}

{{- define "pannier.isEnabled" -}}
{{- if ne (toString (include "pannier.values" . | fromYaml).enabled) "false" }}true{{ end }}
{{- end }}

{{/* Two subcharts of one release may each have a sidecar, so the name holds the chart's too. */}}
{{- define "pannier.name" -}}
{{- $name := .Release.Name }}
{{- range list .Chart.Name "pannier" }}
{{- if not (contains . $name) }}{{ $name = printf "%s-%s" $name . }}{{ end }}
{{- end }}
{{- $name }}
{{- end }}

{{- define "pannier.fleet" -}}
{{- (include "pannier.values" . | fromYaml).fleet | default .Release.Name }}
{{- end }}

{{- define "pannier.image" -}}
{{- with (include "pannier.values" . | fromYaml).image }}
{{- .repository }}{{ if .digest }}@{{ .digest }}{{ else }}:{{ .tag }}{{ end }}
{{- end }}
{{- end }}

{{- define "pannier.isNative" -}}
{{- $native := (include "pannier.values" . | fromYaml).native | toString }}
{{- if eq $native "auto" }}
{{- $native = semverCompare ">=1.29.0-0" .Capabilities.KubeVersion.Version | toString }}
{{- end }}
{{- if eq $native "true" }}true{{ end }}
{{- end }}

{{- define "pannier.socket" -}}
/run/pannier/pannier.sock
{{- end }}
