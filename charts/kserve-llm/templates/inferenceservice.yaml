{{- if eq .Values.mode "kserve" }}
{{- $model := include "kserve-llm.model" . | fromYaml }}
{{- $scaling := .Values.autoscaling }}
{{- $knative := include "kserve-llm.knative" . }}
{{- $keda := and $scaling.enabled (not $knative) }}
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "kserve-llm.labels" . | nindent 4 }}
  annotations:
    serving.kserve.io/deploymentMode: {{ if $knative }}Knative{{ else }}Standard{{ end }}
    {{- if $keda }}
    serving.kserve.io/autoscalerClass: keda
    {{- end }}
spec:
  predictor:
    {{- with .Values.podAnnotations }}
    annotations: {{ toJson . }}
    {{- end }}
    {{- with .Values.podLabels }}
    labels: {{ toJson . }}
    {{- end }}
    minReplicas: {{ .Values.replicas }}
    maxReplicas: {{ ternary $scaling.maxReplicas (max 1 .Values.replicas) $scaling.enabled }}
    {{- if $keda }}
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
    {{- else if $scaling.enabled }}
    scaleMetric: concurrency
    scaleTarget: {{ $scaling.sequencesPerReplica }}
    {{- end }}
    timeout: {{ include "kserve-llm.routeTimeout" . }}
    {{- if not $knative }}
    deploymentStrategy:
      type: RollingUpdate
      rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
    {{- else if lt (int .Values.knative.canaryTrafficPercent) 100 }}
    canaryTrafficPercent: {{ .Values.knative.canaryTrafficPercent }}
    {{- end }}
    {{- include "kserve-llm.fields" $model.pod | nindent 4 }}
    model:
      modelFormat: {name: huggingface}
      runtime: {{ .Release.Name }}
      protocolVersion: v2
      {{- with $model.storageUri }}
      storageUri: {{ quote . }}
      {{- end }}
      {{- include "kserve-llm.fields" $model.container | nindent 6 }}
{{- end }}
