{{- if and .Values.devRedis.enabled (include "chart.isEnabled" $) }}
{{- $redis := list . "redis" }}
{{- $maxMemory := include "pannier.bytes" (list "devRedis.maxMemory" .Values.devRedis.maxMemory) }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "chart.metadata" $redis | nindent 2 }}
spec:
  replicas: 1
  # Two servers behind one Service would split the fleet.
  strategy:
    type: Recreate
  selector:
    matchLabels:
      {{- include "chart.selector" $redis | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "chart.selector" $redis | nindent 8 }}
    spec:
      {{- include "chart.podSpec" . | nindent 6 }}
      containers:
        - name: redis
          image: {{ .Values.devRedis.image | quote }}
          command: [redis-server]
          args: [--save, "", --protected-mode, "no", --maxmemory, {{ quote $maxMemory }}, --maxmemory-policy, volatile-lru]
          ports:
            - {name: redis, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: redis}
            periodSeconds: 2
          resources:
            requests: {cpu: 50m}
            # Fragmentation and clients' buffers come on top of maxmemory.
            limits: {memory: {{ div $maxMemory 524288 | add 32 }}Mi}
          securityContext: {{ include "chart.sidecar" (list "securityContext" .) }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "chart.metadata" $redis | nindent 2 }}
spec:
  selector:
    {{- include "chart.selector" $redis | nindent 4 }}
  ports:
    - {name: redis, port: 6379, targetPort: redis}
---
# It has no password, so only this namespace's pods with a sidecar may reach it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "chart.metadata" $redis | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "chart.selector" $redis | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchExpressions:
              - {key: pannier/fleet, operator: Exists}
      ports:
        - port: 6379
{{- end }}
