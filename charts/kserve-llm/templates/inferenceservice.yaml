{{- if eq .Values.mode "kserve" }}
{{- $model := include "kserve-llm.model" . | fromYaml }}
{{- $scaling := .Values.autoscaling }}
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "kserve-llm.labels" . | nindent 4 }}
  annotations:
    serving.kserve.io/deploymentMode: Standard
    {{- if $scaling.enabled }}
    serving.kserve.io/autoscalerClass: keda
    {{- end }}
spec:
  predictor:
    {{- with .Values.podAnnotations }}
    annotations: {{ toJson . }}
    {{- end }}
    minReplicas: {{ .Values.replicas }}
    maxReplicas: {{ ternary $scaling.maxReplicas .Values.replicas $scaling.enabled }}
    {{- if $scaling.enabled }}
    autoScaling:
      metrics:
        - type: External
          external:
            metric:
              backend: prometheus
              serverAddress: {{ quote $scaling.prometheus }}
              query: >-
                sum(vllm:num_requests_running{ {{- include "kserve-llm.series" . -}} })
                + sum(vllm:num_requests_waiting{ {{- include "kserve-llm.series" . -}} })
            target: {type: Value, value: {{ quote $scaling.sequencesPerReplica }}}
    {{- end }}
    # Longer than the server's own limit, so that the client gets the server's error and not a cut stream.
    timeout: {{ add .Values.seconds.request 10 }}
    deploymentStrategy:
      type: RollingUpdate
      rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
    {{- include "kserve-llm.fields" $model.pod | nindent 4 }}
    model:
      modelFormat: {name: huggingface}
      runtime: {{ .Release.Name }}
      protocolVersion: v2
      {{- /* The server fetches from the hub itself: it takes only the files that it needs. */}}
      {{- if not (hasPrefix "hf://" .Values.model.uri) }}
      storageUri: {{ quote .Values.model.uri }}
      {{- end }}
      {{- include "kserve-llm.fields" $model.container | nindent 6 }}
{{- end }}
