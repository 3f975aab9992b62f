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

{{/* The Secrets that are mounted as files, by their volume's name. A subPath would keep their changes from the pod. */}}
{{- define "kserve-llm.secretFiles" -}}
{{- if and .Values.apiKeys.secret .Values.apiKeys.asFile }}
keys: {flag: api_key_file, secret: {{ quote .Values.apiKeys.secret }}, key: {{ quote .Values.apiKeys.key }}}
{{- end }}
{{- if .Values.tenants.secret }}
tenants: {flag: tenants_file, secret: {{ quote .Values.tenants.secret }}, key: {{ quote .Values.tenants.key }}}
{{- end }}
{{- end }}

{{- define "kserve-llm.secretVolume" -}}
- {name: {{ .name }}, secret: {secretName: {{ quote .from.secret }}, items: [{key: {{ quote .from.key }}, path: {{ quote .from.key }}}]}}
{{- end }}

{{/* pvc://claim/folder, as {claim, folder}. */}}
{{- define "kserve-llm.claim" -}}
{{- $parts := splitn "/" 2 (trimPrefix "pvc://" .) -}}
{{ dict "claim" $parts._0 "folder" (trimSuffix "/" ($parts._1 | default "")) | toYaml }}
{{- end }}
