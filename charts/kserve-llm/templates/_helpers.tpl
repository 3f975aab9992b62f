{{- define "kserve-llm.selector" -}}
app.kubernetes.io/name: kserve-llm
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "kserve-llm.labels" -}}
{{ include "kserve-llm.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* KServe names a predictor's Service itself. */}}
{{- define "kserve-llm.service" -}}
{{ .Release.Name }}{{ if eq .Values.mode "kserve" }}-predictor{{ end }}
{{- end }}

{{/* The labels that pick this release's series in Prometheus. */}}
{{- define "kserve-llm.series" -}}
namespace="{{ .Release.Namespace }}",model_name="{{ .Release.Name }}"
{{- end }}

{{- define "kserve-llm.scrape" -}}
prometheus.kserve.io/port: {{ .Values.ports.http | quote }}
prometheus.kserve.io/path: /metrics
{{- end }}

{{- define "kserve-llm.securityContext" -}}
runAsNonRoot: true
runAsUser: 1000
runAsGroup: 1000
readOnlyRootFilesystem: true
allowPrivilegeEscalation: false
capabilities: {drop: [ALL]}
seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "kserve-llm.secretEnv" -}}
- name: {{ .name }}
  valueFrom:
    secretKeyRef: {name: {{ .from.secret | quote }}, key: {{ .from.key | quote }}}
{{- end }}

{{/* pvc://claim/folder, as {claim, folder}. */}}
{{- define "kserve-llm.claim" -}}
{{- $parts := splitn "/" 2 (trimPrefix "pvc://" .) -}}
{{ dict "claim" $parts._0 "folder" (trimSuffix "/" ($parts._1 | default "")) | toYaml }}
{{- end }}
