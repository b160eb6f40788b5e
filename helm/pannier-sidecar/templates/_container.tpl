{{- define "pannier.container" -}}
{{- $values := include "pannier.values" . | fromYaml }}
{{- $settings := include "pannier.settings" . | fromYaml }}
{{- $opsPort := include "pannier.opsPort" . -}}
name: pannier
image: {{ include "pannier.image" . | quote }}
imagePullPolicy: {{ $values.image.pullPolicy }}
args: [serve, --config, /etc/pannier/pannier.yaml]
env:
  {{- include "pannier.env" . | nindent 2 }}
  - name: POD_IP
    valueFrom:
      fieldRef:
        fieldPath: status.podIP
  {{- /* A pod's limit cannot change, so a new ConfigMap must not raise a running pod's budget. */}}
  - name: PANNIER__L1__MAX_BYTES
    value: {{ include "pannier.l1Bytes" $values | quote }}
  {{- /* Changes the pod, and so starts a rollout, when a reload would not be enough. */}}
  {{- with $settings.redis_proxy }}{{ $_ := unset . "cache" }}{{ end }}
  - name: PANNIER_SETTINGS_CHECKSUM
    value: {{ omit $settings "namespaces" "l1" "audit" "log_level" "shutdown_grace" | toJson | sha256sum | trunc 16 | quote }}
  {{- range $name, $server := pick $values "redis" "redisProxy" }}
  {{- range $setting, $key := omit (include "pannier.redisSecretKeys" (list $values $name) | fromYaml) "password" }}
  - name: {{ include "pannier.secretVariable" (list $name $setting) }}
    valueFrom:
      secretKeyRef:
        name: {{ $server.existingSecret | quote }}
        key: {{ $key | quote }}
  {{- end }}
  {{- end }}
  {{- range $values.env }}
  {{- if eq (upper .name) "PANNIER__ALLOW_PLAINTEXT" }}{{ include "pannier.refusePlaintext" . }}{{ end }}
  {{- if regexMatch "^PANNIER__(L1|L1__MAX_BYTES|LISTEN|OPS_LISTEN|REDIS_PROXY(__LISTEN|__MAX_CONNECTIONS)?)$" .name }}
  {{- fail (printf "pannier: put %s in `settings`, not in `env`: the pod is built from it" .name) }}
  {{- end }}
  - {{ toJson . }}
  {{- end }}
{{- with $values.envFrom }}
envFrom: {{ toJson . }}
{{- end }}
ports:
  - name: pannier-ops
    containerPort: {{ $opsPort }}
{{- /* A mesh may send an HTTP, TCP or gRPC probe to its proxy, which may not have started. */}}
{{- $probe := list "python3" "-m" "pannier_sidecar.probe" (include "pannier.socket" .) }}
startupProbe:
  exec: {command: {{ toJson $probe }}}
  periodSeconds: 1
  timeoutSeconds: 5
  failureThreshold: 120
{{- /* No readiness probe: a busy sidecar must not take its application out of service. */}}
livenessProbe:
  exec: {command: {{ toJson $probe }}}
  periodSeconds: 20
  timeoutSeconds: 5
  failureThreshold: 3
terminationMessagePolicy: FallbackToLogsOnError
resources: {{ include "pannier.resources" (list $values $settings) }}
securityContext: {{ include "pannier.securityContext" . }}
volumeMounts:
  - name: pannier-run
    mountPath: {{ include "pannier.socket" . | dir }}
  {{- /* The whole folder: the kubelet never updates a subPath mount. */}}
  - name: pannier-settings
    mountPath: /etc/pannier
    readOnly: true
  {{- range $server, $_ := include "pannier.passwordSecrets" $values | fromYaml }}
  - name: pannier-{{ $server }}-password
    mountPath: {{ include "pannier.passwordFile" $server | dir }}
    readOnly: true
  {{- end }}
  {{- range $values.volumeMounts }}
  - {{ toJson . }}
  {{- end }}
{{- end }}

{{/* Takes the root context, and the source of the volume that holds pannier.yaml. */}}
{{- define "pannier.volumesWith" -}}
{{- $values := include "pannier.values" (first .) | fromYaml -}}
- name: pannier-run
  emptyDir:
    medium: Memory
- name: pannier-settings
  {{- last . | toYaml | nindent 2 }}
{{- range $server, $secret := include "pannier.passwordSecrets" $values | fromYaml }}
- name: pannier-{{ $server }}-password
  secret:
    secretName: {{ $secret.existingSecret | quote }}
    items: [{key: {{ $secret.passwordKey | quote }}, path: password}]
{{- end }}
{{- with $values.volumes }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{- define "pannier.securityContext" -}}
{{- $values := include "pannier.values" . | fromYaml }}
{{- $user := ternary (dict "runAsUser" 65532 "runAsGroup" 65532) (dict) $values.fixedUser }}
{{- mergeOverwrite $user $values.securityContext | toJson }}
{{- end }}
