{{/* The sidecar's pannier.yaml. */}}
{{- define "pannier.settings" -}}
{{- $values := include "pannier.values" . | fromYaml }}
{{- $settings := $values.settings | default dict }}
{{- if ne (toString ($settings.allow_plaintext | default false)) "false" }}{{ include "pannier.refusePlaintext" . }}{{ end }}

{{- $socket := printf "unix://%s" (include "pannier.socket" .) }}
{{- $listen := $settings.listen | default "127.0.0.1:7420" }}
{{- $listen = ternary (list $listen) $listen (kindIs "string" $listen) }}
{{- $_ := set $settings "listen" (prepend $listen $socket | uniq) }}

{{- /* The brackets suit an IPv4 address as well as an IPv6 one. */}}
{{- $_ = set $settings "ops_listen" ($settings.ops_listen | default "[${POD_IP}]:7421") }}
{{- if or (regexMatch `^(127\.|localhost:|\[::1\])` $settings.ops_listen) (not (regexMatch `:[1-9][0-9]*$` $settings.ops_listen)) }}
{{- fail "pannier: settings.ops_listen must have a fixed port and must not be loopback, since scrapes go to the pod's IP" }}
{{- end }}

{{- $proxy := include "pannier.redis" (list $values "redisProxy") | fromYaml }}
{{- if and $proxy (not $proxy.url) }}
{{- fail "pannier: the Redis proxy needs the application's Redis. Set `redisProxy.url`, or `redisProxy.existingSecret` with `redisProxy.urlKey`" }}
{{- end }}

{{- $redis := include "pannier.redis" (list $values "redis") | fromYaml }}
{{- /* Redis's key tracking keeps the proxies of all replicas in step. Only namespaces need `redis`. */}}
{{- $isOnlyProxy := and $proxy (not $settings.namespaces) (not (omit $redis "key_prefix")) }}
{{- if and $redis.url $values.standalone }}
{{- fail "pannier: set either Redis or `standalone: true`, not both" }}
{{- else if $redis.url }}
{{- $_ = set $settings "redis" $redis }}
{{- else if or $values.standalone $isOnlyProxy }}
{{- $_ = unset $settings "redis" }}
{{- else }}
{{- fail "pannier: replicas with no Redis cannot invalidate each other. Set `redis.url`, or `redis.existingSecret` with `redis.urlKey`; or accept that with `standalone: true`" }}
{{- end }}

{{- if $proxy }}
{{- $addresses := $proxy.listen | default "127.0.0.1:6379" }}
{{- $_ = set $proxy "listen" (ternary (list $addresses) $addresses (kindIs "string" $addresses)) }}
{{- include "pannier.checkProxyPorts" (set $settings "redis_proxy" $proxy) }}
{{- else }}
{{- $_ = unset $settings "redis_proxy" }}
{{- end }}

{{- if (include "pannier.passwordSecrets" $values | fromYaml).postgres }}
{{- range $namespace := $settings.namespaces | default dict | values | compact }}
{{- $origin := $namespace.origin | default dict }}
{{- range list $origin $origin.fallback $namespace.outbox | compact }}
{{- if and .dsn (not .password) (not .password_file) }}
{{- $_ = set . "password_file" (include "pannier.passwordFile" "postgres") }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{- /* In a URL, a setting, a header or a DSN. A value with a brace is a variable or a key's part. */}}
{{- if regexMatch `(?i)://[^/"@:]*:[^/"@{]+@|"(password|token|authorization)":("[^{"]+"|[0-9])|[ ?&"]password='?[^${']` (toRawJson $settings) }}
{{- fail "pannier: a password or token in the settings would be stored in a ConfigMap. Use `redis.existingSecret` or `redisProxy.existingSecret`, or write ${VARIABLE} and set it from a Secret in `env`" }}
{{- end }}
{{- toYaml $settings }}
{{- end }}

{{/*
Takes the values and `redis` or `redisProxy`. That Redis's group of the settings, with the URL and
references to the Secret's variables.
*/}}
{{- define "pannier.redis" -}}
{{- $name := last . }}
{{- $server := get (first .) $name | default dict }}
{{- $redis := get (first .).settings (snakecase $name) | default dict | deepCopy }}
{{- $fromSecret := include "pannier.redisSecretKeys" . | fromYaml }}
{{- if gt (list $redis.url $server.url $fromSecret.url | compact | len) 1 }}
{{- fail (printf "pannier: give Redis's URL once: in `%s.url`, `settings.%s.url` or `%s.urlKey`" $name (snakecase $name) $name) }}
{{- end }}
{{- with $server.url }}{{ $_ := set $redis "url" . }}{{ end }}
{{- if $fromSecret.password }}
{{- $_ := set (unset $redis "password") "password_file" (include "pannier.passwordFile" (kebabcase $name)) }}
{{- end }}
{{- range $setting, $_ := omit $fromSecret "password" }}
{{- $_ = set $redis $setting (printf "${%s}" (include "pannier.secretVariable" (list $name $setting))) }}
{{- end }}
{{- toYaml $redis }}
{{- end }}

{{/* Takes the values and `redis` or `redisProxy`. The Secret's keys, by the setting that each fills. */}}
{{- define "pannier.redisSecretKeys" -}}
{{- $name := last . }}
{{- with get (first .) $name }}
{{- if not .existingSecret }}
{{- if or .urlKey .usernameKey }}
{{- fail (printf "pannier: `%s.urlKey` and `%s.usernameKey` need `%s.existingSecret`" $name $name $name) }}
{{- end }}
{{- else if .urlKey }}
url: {{ .urlKey | quote }}
{{- else }}
{{- with .passwordKey }}
password: {{ . | quote }}
{{- end }}
{{- with .usernameKey }}
username: {{ . | quote }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{/* Takes `redis` or `redisProxy`, and a setting. The variable that brings it from the Secret. */}}
{{- define "pannier.secretVariable" -}}
PANNIER_{{ first . | snakecase | upper }}_{{ last . | upper }}
{{- end }}

{{/* Takes the values. The Secrets whose passwords are mounted, by the server that each is for. */}}
{{- define "pannier.passwordSecrets" -}}
{{- range $server, $secret := pick . "redis" "redisProxy" "postgres" }}
{{- if and $secret.existingSecret $secret.passwordKey (not $secret.urlKey) }}
{{ kebabcase $server }}: {{ toJson $secret }}
{{- end }}
{{- end }}
{{- end }}

{{/* Takes the settings. Fails if the Redis proxy would listen on a port that the pod uses already. */}}
{{- define "pannier.checkProxyPorts" -}}
{{- $taken := dict (splitList ":" .ops_listen | last) "settings.ops_listen" }}
{{- range .listen }}{{ $_ := set $taken (splitList ":" . | last) "settings.listen" }}{{ end }}
{{- range $name, $redis := pick . "redis" "redis_proxy" }}
{{- with regexFind `^rediss?://([^/]*@)?(localhost|127\.[0-9.]+|\[::1\])(:[0-9]+)?(/|$)` (toString $redis.url | lower) }}
{{- $port := trimSuffix "/" . | regexFind `:[0-9]+$` | trimPrefix ":" | default (empty $redis.sentinel | ternary "6379" "26379") }}
{{- $_ := set $taken $port (printf "the Redis in this pod that `%s` names" $name) }}
{{- end }}
{{- end }}
{{- range $address := .redis_proxy.listen }}
{{- with get $taken (splitList ":" $address | last) }}
{{- fail (printf "pannier: the Redis proxy's %s collides with %s. Give `settings.redis_proxy.listen` another port" $address .) }}
{{- end }}
{{- end }}
{{- end }}

{{/* Where the pod's Redis clients connect. Empty with no Redis proxy. */}}
{{- define "pannier.proxyAddress" -}}
{{- with (include "pannier.settings" . | fromYaml).redis_proxy }}
{{- $address := first .listen }}
{{- if or (contains "${" $address) (hasSuffix ":0" $address) }}
{{- fail "pannier: the first address in settings.redis_proxy.listen must have no variable and a fixed port, since the application is given it" }}
{{- end }}
{{- regexReplaceAll `^0\.0\.0\.0:` $address "127.0.0.1:" | replace "[::]:" "[::1]:" }}
{{- end }}
{{- end }}

{{/* Where the pod's Redis clients connect while there is no sidecar. Empty with no Redis proxy. */}}
{{- define "pannier.directAddress" -}}
{{- $values := include "pannier.values" . | fromYaml }}
{{- $proxy := include "pannier.redis" (list $values "redisProxy") | fromYaml }}
{{- if $proxy.url }}
{{- $address := ($values.redisProxy | default dict).directAddress }}
{{- $listen := $proxy.listen | default "" }}
{{- $listen = ternary (list $listen) $listen (kindIs "string" $listen) | first }}
{{- $plain := `^(?i:redis)://(?:[^/@]*@)?([\w.-]+|\[[0-9A-Fa-f:.]+\])(:[0-9]+)?(?:/[0-9]*)?/?$` }}
{{- /* The application's own URL must work as it is, with another host and port in it. */}}
{{- if and (not $address) (regexMatch $plain $proxy.url) (not $proxy.sentinel) (not (hasPrefix "unix:" $listen)) }}
{{- $address = print (regexReplaceAll $plain $proxy.url "${1}") (regexReplaceAll $plain $proxy.url "${2}" | default ":6379") }}
{{- end }}
{{- required "pannier: with `enabled: false` the application goes straight to Redis, but TLS, Sentinel, a unix socket or a URL from a Secret or variable leaves no host:port that is sure to work. Make the application's own URL suit its Redis, and set `redisProxy.directAddress`" $address }}
{{- end }}
{{- end }}

{{- define "pannier.refusePlaintext" -}}
{{- fail "pannier: `allow_plaintext` is for development, and would open the cache to the whole cluster. To listen beyond the pod, set `settings.tls` with a token or a client CA" }}
{{- end }}

{{/* Takes the server's name. */}}
{{- define "pannier.passwordFile" -}}
/etc/pannier-{{ . }}/password
{{- end }}

{{- define "pannier.opsPort" -}}
{{- (include "pannier.settings" . | fromYaml).ops_listen | splitList ":" | last }}
{{- end }}
