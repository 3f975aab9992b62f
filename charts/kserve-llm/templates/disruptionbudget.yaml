{{- if and .Values.disruptionBudget.enabled (ne .Values.mode "runtime") }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "kserve-llm.labels" . | nindent 4 }}
spec:
  maxUnavailable: {{ .Values.disruptionBudget.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "kserve-llm.selector" . | nindent 6 }}
{{- end }}
