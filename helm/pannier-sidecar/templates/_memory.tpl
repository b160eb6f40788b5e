{{/* Takes the values and the settings. The daemon's RSS stays under about 80 MiB + 1.25 x l1.max_bytes. */}}
{{- define "pannier.resources" -}}
{{- $values := first . }}
{{- $mebibyte := 1048576 }}
{{- $needed := include "pannier.l1Bytes" $values | mulf 1.25 | addf (mul 80 $mebibyte) }}
{{- $headroom := include "pannier.bytes" (list "memoryHeadroom" $values.memoryHeadroom) }}
{{- with (last .).redis_proxy }}{{ $headroom = include "pannier.proxyBytes" . | addf $headroom }}{{ end }}
{{- $resources := $values.resources | default dict }}
{{- $limits := $resources.limits | default dict }}
{{- $requests := $resources.requests | default dict }}
{{- $limit := $limits.memory | default (printf "%dMi" (divf (addf $needed $headroom) $mebibyte | ceil | int64)) }}
{{- if lt (include "pannier.bytes" (list "resources.limits.memory" $limit) | float64) $needed }}
{{- fail (printf "pannier: resources.limits.memory must be at least %dMi for this settings.l1.max_bytes" (divf $needed $mebibyte | ceil | int64)) }}
{{- end }}
{{- $_ := set $resources "limits" (set $limits "memory" $limit) }}
{{- set $resources "requests" (set $requests "memory" ($requests.memory | default $limit)) | toJson }}
{{- end }}

{{/*
Takes `settings.redis_proxy`. Its clients may leave 64 MiB of replies unread. Each also takes 8 KiB,
or 96 KiB with TLS to Redis, which a URL from a Secret may ask for.
*/}}
{{- define "pannier.proxyBytes" -}}
{{- $connections := .max_connections | default 2000 | int64 }}
{{- if not $connections }}
{{- fail "pannier: settings.redis_proxy.max_connections must be a number, and no variable, since the memory limit is worked out from it" }}
{{- end }}
{{- $kibibytes := regexMatch "^(redis|unix):" .url | ternary 8 96 }}
{{- mul $connections $kibibytes 1024 | add (mul 64 1048576) }}
{{- end }}

{{/* Takes the values. */}}
{{- define "pannier.l1Bytes" -}}
{{- $l1 := (.settings | default dict).l1 | default dict }}
{{- include "pannier.bytes" (list "settings.l1.max_bytes" ($l1.max_bytes | default "256MiB")) }}
{{- end }}

{{/* Takes a value's name and a size, written as the daemon or Kubernetes would have it. */}}
{{- define "pannier.bytes" -}}
{{- $size := last . | toString | lower | nospace | trimSuffix "b" }}
{{- $number := regexFind `^[0-9]*\.?[0-9]+(e[+-]?[0-9]+)?` $size }}
{{- $unit := trimPrefix $number $size }}
{{- if not (and $number (regexMatch "^([kmgt]i?)?$" $unit)) }}
{{- fail (printf "pannier: %s must be a size such as 256Mi, and no variable, since the memory limit is worked out from it" (first .)) }}
{{- end }}
{{- range until (get (dict "k" 1 "m" 2 "g" 3 "t" 4) (trimSuffix "i" $unit) | int) }}
{{- $number = mulf $number (ternary 1024 1000 (hasSuffix "i" $unit)) }}
{{- end }}
{{- float64 $number | int64 }}
{{- end }}
