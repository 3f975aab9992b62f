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
{{- $context := dict "runAsNonRoot" true "runAsUser" 1000 "runAsGroup" 1000 "readOnlyRootFilesystem" true }}
{{- $_ := set $context "allowPrivilegeEscalation" false }}
{{- $_ := set $context "capabilities" (dict "drop" (list "ALL")) }}
{{- $_ := set $context "seccompProfile" (dict "type" "RuntimeDefault") }}
{{- /*
Only a process of the sidecar's user and group can read an oci:// model. KServe gives both containers that user, and the
sidecar no group, so this one names none either. Without a sidecar, user 1000 gets group 1000 from the image.
*/}}
{{- if or (eq .Values.mode "runtime") (and (eq .Values.mode "kserve") (hasPrefix "oci://" .Values.model.uri)) }}
{{- $_ := unset $context "runAsGroup" }}
{{- end }}
{{- /* A container's field would hide the pod's. */}}
{{- range $name, $_ := .Values.podSecurityContext }}
{{- $_ := unset $context $name }}
{{- end }}
{{- range $name, $value := .Values.securityContext }}
{{- $_ := set $context $name $value }}
{{- if kindIs "invalid" $value }}{{ $_ := unset $context $name }}{{ end }}
{{- end }}
{{- toYaml $context }}
{{- end }}

{{/* Not empty in Knative mode. */}}
{{- define "kserve-llm.knative" -}}
{{ if eq (toString .Values.deploymentMode) "Knative" }}{{ .Values.knative.protocol }}{{ end }}
{{- end }}

{{/* Longer than the server's own limit, so that the client gets the server's error and not a cut stream. */}}
{{- define "kserve-llm.routeTimeout" -}}
{{- $seconds := add .Values.seconds.request 10 }}
{{- if include "kserve-llm.knative" . }}{{ min $seconds .Values.knative.maxTimeout }}{{ else }}{{ $seconds }}{{ end }}
{{- end }}

{{/* Not empty where the pod has a GPU, which may be asked for in `resources` too, as a MIG slice is. */}}
{{- define "kserve-llm.onGpu" -}}
{{- if .Values.gpu.count }}yes{{ end }}
{{- range $name, $count := (.Values.resources | default dict).limits }}
{{- if and (or (eq $name $.Values.gpu.resource) (hasPrefix "nvidia.com/" $name)) (ne (toString $count) "0") }}yes{{ end }}
{{- end }}
{{- end }}

{{/* The workflow that publishes the chart notes where its images are. */}}
{{- define "kserve-llm.image" -}}
{{- if .Values.image }}{{ .Values.image }}
{{- else }}
{{- with index (.Chart.Annotations | default dict) "kserve-llm/images" }}
{{- . }}:{{ $.Chart.AppVersion }}-{{ if include "kserve-llm.onGpu" $ }}cuda{{ else }}cpu{{ end }}
{{- end }}
{{- end }}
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
{{- if (.Values.tenants).secret }}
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
