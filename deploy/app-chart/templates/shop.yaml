{{ include "pannier.configMap" . }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}
spec:
  replicas: {{ .Values.replicas }}
  selector:
    matchLabels:
      app: {{ .Release.Name }}
  template:
    metadata:
      labels:
        app: {{ .Release.Name }}
        {{- include "pannier.labels" . | nindent 8 }}
    spec:
      initContainers:
        {{- include "pannier.initContainers" . | nindent 8 }}
      containers:
        {{- include "pannier.containers" . | nindent 8 }}
        - name: shop
          image: {{ .Values.image }}
          ports:
            - {name: http, containerPort: {{ .Values.port }}}
          readinessProbe:
            tcpSocket: {port: http}
            periodSeconds: 2
          env:
            {{- include "pannier.env" . | nindent 12 }}
          volumeMounts:
            {{- include "pannier.volumeMounts" . | nindent 12 }}
      volumes:
        {{- include "pannier.volumes" . | nindent 8 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
spec:
  selector:
    app: {{ .Release.Name }}
  ports:
    - {name: http, port: {{ .Values.port }}, targetPort: http}
