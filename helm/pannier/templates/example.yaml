{{- if and .Values.example.enabled (include "chart.isEnabled" $) }}
{{- $example := list . "example" }}
{{- $values := include "chart.sidecar" (list "values" .) | fromYaml }}
{{ include "chart.sidecar" (list "configMap" . "example") }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "chart.metadata" $example | nindent 2 }}
spec:
  replicas: {{ .Values.example.replicas }}
  selector:
    matchLabels:
      {{- include "chart.selector" $example | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "chart.selector" $example | nindent 8 }}
        {{- include "chart.sidecar" (list "labels" . "example") | nindent 8 }}
      annotations:
        kubectl.kubernetes.io/default-container: app
    spec:
      {{- include "chart.podSpec" . | nindent 6 }}
      initContainers:
        {{- include "chart.sidecar" (list "initContainers" . "example") | nindent 8 }}
      containers:
        {{- include "chart.sidecar" (list "containers" . "example") | nindent 8 }}
        - name: app
          # The sidecar's image holds the Python client too.
          image: {{ include "chart.sidecar" (list "image" .) | quote }}
          imagePullPolicy: {{ $values.image.pullPolicy }}
          command:
            - python
            - -c
            - |
              {{- .Files.Get "files/example_app.py" | nindent 14 }}
          args: ["8080"]
          env:
            {{- include "chart.sidecar" (list "env" .) | nindent 12 }}
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
          volumeMounts:
            {{- include "chart.sidecar" (list "volumeMounts" .) | nindent 12 }}
          ports:
            - {name: http, containerPort: 8080}
          readinessProbe:
            tcpSocket: {port: http}
            periodSeconds: 2
          resources:
            requests: {cpu: 50m}
            limits: {memory: 128Mi}
          securityContext: {{ include "chart.sidecar" (list "securityContext" .) }}
      volumes:
        {{- include "chart.sidecar" (list "volumes" . "example") | nindent 8 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "chart.metadata" $example | nindent 2 }}
spec:
  selector:
    {{- include "chart.selector" $example | nindent 4 }}
  ports:
    - {name: http, port: 80, targetPort: http}
{{- end }}
