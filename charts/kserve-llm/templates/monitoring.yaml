{{- $monitoring := .Values.monitoring }}
{{- $labels := merge (include "kserve-llm.labels" . | fromYaml) $monitoring.labels }}
{{- $series := include "kserve-llm.series" . }}
{{- if $monitoring.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "kserve-llm.selector" . | nindent 6 }}
  podMetricsEndpoints:
    {{- /* Knative renames the port. */}}
    - {port: {{ if include "kserve-llm.knative" . }}user-port{{ else }}http{{ end }}, path: /metrics, interval: 15s}
{{- end }}
{{- if $monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ .Release.Name }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  groups:
    - name: kserve-llm.{{ .Release.Namespace }}.{{ .Release.Name }}
      rules:
        {{- $rules := list }}
        {{- range .Files.Get "files/alerts.yaml" | replace "SERIES" $series | replace "FIRST_TOKEN_SECONDS" (toString $monitoring.firstTokenSeconds) | fromYamlArray }}
        {{- /* Where it scales to zero, having no replica is no fault. */}}
        {{- if or $.Values.replicas (ne .alert "KServeLLMDown") }}{{ $rules = append $rules . }}{{ end }}
        {{- end }}
        {{- toYaml $rules | nindent 8 }}
{{- end }}
{{- if $monitoring.dashboard }}
{{- $source := dict "type" "prometheus" "uid" "${source}" }}
{{- $panels := list }}
{{- range $index, $panel := .Files.Get "files/panels.yaml" | replace "SERIES" $series | fromYamlArray }}
{{- $targets := list }}
{{- range $legend, $query := $panel.queries }}
{{- $targets = append $targets (dict "refId" (print "Q" (len $targets)) "legendFormat" $legend "expr" $query) }}
{{- end }}
{{- $place := dict "x" (mul (mod $index 3) 8) "y" (mul (div $index 3) 8) "w" 8 "h" 8 }}
{{- $fields := dict "defaults" (dict "unit" $panel.unit "min" 0) }}
{{- $panels = append $panels (dict "id" (add1 $index) "type" "timeseries" "title" $panel.title "datasource" $source "gridPos" $place "fieldConfig" $fields "targets" $targets) }}
{{- end }}
{{- $title := print "kserve-llm: " .Release.Namespace "/" .Release.Name }}
{{- $variables := dict "list" (list (dict "name" "source" "type" "datasource" "query" "prometheus")) }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-dashboard
  labels: {{- merge (dict "grafana_dashboard" "1") $labels | toYaml | nindent 4 }}
data:
  {{ .Release.Namespace }}-{{ .Release.Name }}.json: |
    {{- dict "title" $title "uid" (sha256sum $title | trunc 16) "schemaVersion" 39 "refresh" "30s" "time" (dict "from" "now-1h" "to" "now") "templating" $variables "panels" $panels | toPrettyJson | nindent 4 }}
{{- end }}
