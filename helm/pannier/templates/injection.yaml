{{- if .Values.injection.enabled }}
{{- $kube := .Capabilities.KubeVersion.Version }}
{{- if semverCompare "<1.34.0-0" $kube }}
{{- fail "pannier: injection needs Kubernetes 1.34 or later; on this cluster use the pannier-sidecar library chart" }}
{{- end }}
{{- $version := ternary "v1" "v1beta1" (semverCompare ">=1.36.0-0" $kube) }}
{{- /* Both objects are cluster-wide, so their name holds the namespace. */}}
{{- $name := printf "%s.%s" (include "pannier.name" .) .Release.Namespace }}
{{- $metadata := set (omit (include "chart.metadata" (list . "injection") | fromYaml) "namespace") "name" $name }}
apiVersion: admissionregistration.k8s.io/{{ $version }}
kind: MutatingAdmissionPolicy
metadata:
  {{- toYaml $metadata | nindent 2 }}
spec:
  failurePolicy: Fail
  reinvocationPolicy: Never
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
    # The ConfigMap and the Secret exist only in this namespace.
    namespaceSelector:
      matchLabels:
        kubernetes.io/metadata.name: {{ .Release.Namespace | quote }}
    objectSelector:
      matchLabels:
        pannier/inject: {{ .Values.injection.labelValue | quote }}
  matchConditions:
    - name: has-no-sidecar
      expression: >-
        !object.spec.containers.exists(c, c.name == "pannier") &&
        !object.spec.?initContainers.orValue([]).exists(c, c.name == "pannier")
  mutations:
    {{- /* Each of the application's containers gets the variables and the mount, unless it has its own. */}}
    {{- range $group := list "initContainers" "containers" }}
    {{- range $field, $identity := dict "env" "name" "volumeMounts" "mountPath" }}
    {{- range $item := include "chart.sidecar" (list $field $) | fromYamlArray }}
    - patchType: JSONPatch
      jsonPatch:
        expression: >-
          object.spec.?{{ $group }}.orValue([]).transformList(i, c,
          !c.?{{ $field }}.orValue([]).exists(own, own.{{ $identity }} == {{ get $item $identity | toJson }}),
          JSONPatch{op: "add",
          path: "/spec/{{ $group }}/" + string(i) + "/{{ $field }}" + (has(c.{{ $field }}) ? "/0" : ""),
          value: has(c.{{ $field }}) ? dyn({{ include "chart.cel" $item }}) : dyn({{ include "chart.cel" (list $item) }})})
    {{- end }}
    {{- end }}
    {{- end }}
    {{- if include "chart.isEnabled" . }}
    {{- /* A pod that is not always restarted is meant to end, as a Job's is. */}}
    {{- $isJob := `object.spec.?restartPolicy.orValue("Always") != "Always"` }}
    {{- $sidecar := set (include "chart.sidecar" (list "container" .) | fromYaml) "restartPolicy" "Always" }}
    {{- $jobSidecar := include "chart.sidecar" (list "jobContainer" .) | fromYaml }}
    {{- /* The sidecar goes first, so that the application's init containers can use it. */}}
    - patchType: JSONPatch
      jsonPatch:
        expression: >-
          [{{ $isJob }}
          ? dyn({{ include "chart.cel" $jobSidecar }})
          : dyn({{ include "chart.cel" $sidecar }})].map(item,
          has(object.spec.initContainers)
          ? JSONPatch{op: "add", path: "/spec/initContainers/0", value: item}
          : JSONPatch{op: "add", path: "/spec/initContainers", value: [item]})
    {{- /* 30 is Kubernetes' default. Any other grace period is the user's own. */}}
    - patchType: JSONPatch
      jsonPatch:
        expression: >-
          {{ $isJob }} && object.spec.?terminationGracePeriodSeconds.orValue(30) == 30
          ? [JSONPatch{op: "add", path: "/spec/terminationGracePeriodSeconds",
          value: {{ (include "chart.sidecar" (list "job.gracePeriod" .) | fromYaml).terminationGracePeriodSeconds }}}]
          : []
    {{- $additions := dict "imagePullSecrets" .Values.imagePullSecrets
      "volumes" (include "chart.sidecar" (list "volumes" .) | fromYamlArray) }}
    {{- range $field, $items := $additions }}
    {{- range $item := $items }}
    - patchType: JSONPatch
      jsonPatch:
        expression: >-
          [{{ include "chart.cel" $item }}].map(item,
          {{- if eq $field "imagePullSecrets" }}
          !object.spec.?imagePullSecrets.orValue([]).exists(own, own.name == item.name),
          {{- end }}
          has(object.spec.{{ $field }})
          ? JSONPatch{op: "add", path: "/spec/{{ $field }}/0", value: item}
          : JSONPatch{op: "add", path: "/spec/{{ $field }}", value: [item]})
    {{- end }}
    {{- end }}
    - patchType: JSONPatch
      jsonPatch:
        expression: >-
          [JSONPatch{op: "add", path: "/metadata/labels/pannier~1fleet",
          value: {{ include "chart.sidecar" (list "fleet" .) | toJson }}}]
    {{- end }}
---
apiVersion: admissionregistration.k8s.io/{{ $version }}
kind: MutatingAdmissionPolicyBinding
metadata:
  {{- toYaml $metadata | nindent 2 }}
spec:
  policyName: {{ $name }}
{{- end }}
