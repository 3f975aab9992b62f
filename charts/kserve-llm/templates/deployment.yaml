{{- if eq .Values.mode "deployment" }}
{{- $runtime := include "kserve-llm.runtime" . | fromYaml }}
{{- $model := include "kserve-llm.model" . | fromYaml }}
{{- $container := merge (dict) $runtime.container $model.container }}
{{- range list "args" "env" "volumeMounts" }}
{{- $_ := set $container . (concat (get $runtime.container .) (get $model.container . | default list)) }}
{{- end }}
{{- $_ := set $model.pod "volumes" (concat $runtime.volumes ($model.pod.volumes | default list)) }}
{{- $_ := set $model.pod "imagePullSecrets" .Values.imagePullSecrets }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "kserve-llm.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.replicas }}
  progressDeadlineSeconds: {{ add .Values.seconds.startup 600 }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {{- include "kserve-llm.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "kserve-llm.labels" . | fromYaml) (.Values.podLabels | default dict) | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      {{- include "kserve-llm.fields" $model.pod | nindent 6 }}
      containers:
        - {{ include "kserve-llm.fields" $container | indent 10 | trim }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "kserve-llm.labels" . | nindent 4 }}
spec:
  selector: {{- include "kserve-llm.selector" . | nindent 4 }}
  ports:
    - {name: http, port: 80, targetPort: http}
    - {name: grpc, port: {{ .Values.ports.grpc }}, targetPort: grpc, appProtocol: kubernetes.io/h2c}
{{- end }}
