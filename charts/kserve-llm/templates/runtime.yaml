{{- if ne .Values.mode "deployment" }}
{{- $runtime := include "kserve-llm.runtime" . | fromYaml }}
apiVersion: serving.kserve.io/v1alpha1
kind: {{ .Values.runtimeKind }}
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "kserve-llm.labels" . | nindent 4 }}
spec:
  labels: {{- include "kserve-llm.selector" . | nindent 4 }}
  annotations: {{- include "kserve-llm.scrape" . | nindent 4 }}
    {{- if include "kserve-llm.knative" . }}
    serving.knative.dev/progress-deadline: {{ add .Values.seconds.startup 600 }}s
    {{- end }}
  supportedModelFormats:
    # Not selected automatically, so that installing it moves no existing model.
    - {name: huggingface, version: "1", autoSelect: false}
  # V1 is for embedders and classifiers: it has no route that generates.
  protocolVersions: [v2, v1]
  {{- with .Values.imagePullSecrets }}
  imagePullSecrets: {{ toJson . }}
  {{- end }}
  containers: {{- list $runtime.container | toYaml | nindent 4 }}
  volumes: {{- toYaml $runtime.volumes | nindent 4 }}
{{- end }}
