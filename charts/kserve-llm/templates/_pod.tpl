{{/*
A pod has two halves. KServe joins them, from the runtime and the InferenceService; deployment.yaml does the same.
This is the half that every model shares.
*/}}
{{- define "kserve-llm.runtime" -}}
{{- $knative := include "kserve-llm.knative" . }}
{{- $ready := printf "httpGet: {path: /v2/health/ready, port: %d}" (int .Values.ports.http) }}
{{- $live := printf "httpGet: {path: /v2/health/live, port: %d}" (int .Values.ports.http) }}
{{- if eq $knative "grpc" }}
{{- /* Knative would send an HTTP liveness probe to the one port. */}}
{{- $ready = printf "grpc: {port: %d}" (int .Values.ports.grpc) }}
{{- $live = printf "grpc: {port: %d, service: liveness}" (int .Values.ports.grpc) }}
{{- end -}}
container:
  name: kserve-container
  image: {{ include "kserve-llm.image" . | quote }}
  imagePullPolicy: {{ .Values.imagePullPolicy }}
  command: [python, -m, kserve_llm]
  args:
    - --model_name={{ if eq .Values.mode "deployment" }}{{ .Release.Name }}{{ else }}{{`{{.Name}}`}}{{ end }}
    - --http_port={{ .Values.ports.http }}
    - --grpc_port={{ .Values.ports.grpc }}
    - --request_timeout={{ sub (include "kserve-llm.routeTimeout" .) 10 }}
    - --grace_period={{ int .Values.seconds.drain }}
  env:
    - {name: HOME, value: /tmp}
    - {name: HF_HOME, value: /tmp/huggingface}
    {{- if .Values.tracing.endpoint }}
    - {name: OTEL_EXPORTER_OTLP_ENDPOINT, value: {{ .Values.tracing.endpoint | quote }}}
    {{- end }}
  ports:
    {{- if eq $knative "grpc" }}
    - {name: h2c, containerPort: {{ .Values.ports.grpc }}, protocol: TCP}
    {{- else if $knative }}
    - {containerPort: {{ .Values.ports.http }}, protocol: TCP}
    {{- else }}
    - {name: http, containerPort: {{ .Values.ports.http }}, protocol: TCP}
    - {name: grpc, containerPort: {{ .Values.ports.grpc }}, protocol: TCP}
    {{- end }}
  startupProbe:
    {{ $ready }}
    periodSeconds: 5
    timeoutSeconds: 5
    failureThreshold: {{ div (int .Values.seconds.startup) 5 }}
  readinessProbe:
    {{ $ready }}
    periodSeconds: 5
    timeoutSeconds: 5
    failureThreshold: 2
  livenessProbe:
    {{ $live }}
    periodSeconds: 10
    timeoutSeconds: 5
    failureThreshold: 3
  {{- if not $knative }}
  lifecycle:
    preStop:
      exec: {command: [sleep, {{ int .Values.seconds.preStop | quote }}]}
  {{- end }}
  terminationMessagePolicy: FallbackToLogsOnError
  securityContext: {{- include "kserve-llm.securityContext" . | nindent 4 }}
  volumeMounts:
    - {name: tmp, mountPath: /tmp}
    - {name: shm, mountPath: /dev/shm}
volumes:
  - {name: tmp, emptyDir: {}}
  - {name: shm, emptyDir: {medium: Memory, sizeLimit: {{ .Values.sharedMemory | quote }}}}
{{- end }}

{{/* The half that belongs to one model. */}}
{{- define "kserve-llm.model" -}}
{{- $v := .Values }}
{{- $plain := eq $v.mode "deployment" }}
{{- $claims := dict }}
{{- $files := include "kserve-llm.secretFiles" . | fromYaml }}
{{- if hasPrefix "pvc://" $v.draftModel.uri }}
{{- $_ := set $claims "draft" (include "kserve-llm.claim" $v.draftModel.uri | fromYaml) }}
{{- end }}
{{- if $v.adapters.uri }}
{{- $_ := set $claims "adapters" (include "kserve-llm.claim" $v.adapters.uri | fromYaml) }}
{{- end }}
{{- $resources := deepCopy ($v.resources | default dict) }}
{{- if $v.gpu.count }}
{{- $gpus := dict $v.gpu.resource $v.gpu.count }}
{{- $resources = merge $resources (dict "requests" $gpus "limits" $gpus) }}
{{- end }}
{{- $onGpu := include "kserve-llm.onGpu" . }}
{{- if $v.gpu.kernelCache }}
{{- if not $onGpu }}
{{- fail "gpu.kernelCache keeps compiled GPU kernels, so it needs gpu.count" }}
{{- end }}
{{- $_ := set $claims "kernels" (include "kserve-llm.claim" $v.gpu.kernelCache | fromYaml) }}
{{- end }}
{{- /* A pod that has one claim as two volumes may never start. So each claim is one volume, under one name. */}}
{{- $names := dict }}
{{- range $v.volumes }}
{{- if .persistentVolumeClaim }}{{ $_ := set $names .persistentVolumeClaim.claimName .name }}{{ end }}
{{- end }}
{{- $theirs := keys $names }}
{{- range $name, $source := $claims }}
{{- $_ := set $names $source.claim (get $names $source.claim | default $name) }}
{{- end }}
{{- if hasPrefix "pvc://" $v.model.uri }}
{{- $source := include "kserve-llm.claim" $v.model.uri | fromYaml }}
{{- if or $plain (hasKey $names $source.claim) }}
{{- $_ := set $claims "models" $source }}
{{- $_ := set $names $source.claim (get $names $source.claim | default "models") }}
{{- end }}
{{- end }}
{{- $image := and $plain (hasPrefix "oci://" $v.model.uri) -}}
{{- /* KServe fetches or mounts the rest. From the hub, the server itself takes only the files that it needs. */}}
storageUri: {{ if or $claims.models (hasPrefix "hf://" $v.model.uri) }}""{{ else }}{{ quote $v.model.uri }}{{ end }}
container:
  args:
    {{- if hasPrefix "hf://" $v.model.uri }}
    {{- $hub := splitn ":" 2 (trimPrefix "hf://" $v.model.uri) }}
    - {{ print "--model_id=" $hub._0 | quote }}
    {{- with $hub._1 }}
    - {{ print "--model_revision=" . | quote }}
    {{- end }}
    {{- else if $image }}
    - --model_dir=/mnt/image/models
    {{- else if and $plain (not $claims.models) }}
    - {{ print "--model_id=" $v.model.uri | quote }}
    {{- else }}
    - --model_dir=/mnt/models
    {{- end }}
    {{- with $v.model.ggufFile }}
    - {{ print "--gguf_file=" . | quote }}
    {{- end }}
    {{- with $v.model.quantize }}
    - --quantize={{ . }}
    {{- end }}
    {{- range $v.model.aliases }}
    - {{ print "--model_alias=" . | quote }}
    {{- end }}
    {{- if $claims.draft }}
    - --draft_model=/mnt/draft
    {{- else if $v.draftModel.uri }}
    {{- $hub := splitn ":" 2 (trimPrefix "hf://" $v.draftModel.uri) }}
    - {{ print "--draft_model=" $hub._0 | quote }}
    {{- with $hub._1 }}
    - {{ print "--draft_revision=" . | quote }}
    {{- end }}
    {{- end }}
    {{- with $v.draftModel.ggufFile }}
    - {{ print "--draft_gguf_file=" . | quote }}
    {{- end }}
    {{- if $onGpu }}
    - --device=cuda
    {{- end }}
    {{- with $v.tensorParallelSize | default $v.gpu.count }}
    - --tensor_parallel_size={{ . }}
    {{- end }}
    {{- if $claims.adapters }}
    - --adapter_dir=/mnt/adapters
    {{- end }}
    {{- range $name, $path := $v.adapters.preload }}
    - {{ print "--lora_modules=" $name "=" $path | quote }}
    {{- end }}
    {{- range $v.adapters.allowHub }}
    - {{ print "--allow_hub_adapters=" . | quote }}
    {{- end }}
    {{- if $v.adapters.routes }}
    - --enable_adapter_routes
    {{- end }}
    {{- range $v.logitsProcessors.names }}
    - {{ print "--logits_processors=/mnt/processors/" . | quote }}
    {{- end }}
    {{- range $name, $file := $files }}
    - {{ printf "--%s=/mnt/%s/%s" $file.flag $name $file.key | quote }}
    {{- end }}
    {{- range $v.extraArgs }}
    - {{ quote . }}
    {{- end }}
  env:
    {{- if $v.hfToken.secret }}
    {{- include "kserve-llm.secretEnv" (dict "name" "HF_TOKEN" "from" $v.hfToken) | nindent 4 }}
    {{- end }}
    {{- if and $v.apiKeys.secret (not $files.keys) }}
    {{- include "kserve-llm.secretEnv" (dict "name" "KSERVE_LLM_API_KEYS" "from" $v.apiKeys) | nindent 4 }}
    {{- end }}
    {{- if $claims.kernels }}
    - {name: TRITON_CACHE_DIR, value: /mnt/kernels}
    {{- end }}
    {{- range $v.extraEnv }}
    - {{ toJson . }}
    {{- end }}
  envFrom: {{ toJson $v.envFrom }}
  resources: {{ toJson $resources }}
  volumeMounts:
    {{- range $name, $source := $claims }}
    - name: {{ get $names $source.claim | quote }}
      mountPath: /mnt/{{ $name }}
      subPath: {{ quote $source.folder }}
      readOnly: {{ ne $name "kernels" }}
    {{- end }}
    {{- if $image }}
    - {name: image, mountPath: /mnt/image, readOnly: true}
    {{- end }}
    {{- range $v.volumeMounts }}
    - {{ toJson . }}
    {{- end }}
    {{- range $name, $_ := $files }}
    - {name: {{ $name }}, mountPath: /mnt/{{ $name }}, readOnly: true}
    {{- end }}
    {{- if $v.logitsProcessors.configMap }}
    - {name: processors, mountPath: /mnt/processors, readOnly: true}
    {{- end }}
pod:
  {{- if not (include "kserve-llm.knative" .) }}
  # The server needs a moment after the drain, to end the streams that are left with an error.
  terminationGracePeriodSeconds: {{ add $v.seconds.preStop $v.seconds.drain 15 }}
  {{- end }}
  enableServiceLinks: false
  automountServiceAccountToken: false
  {{- with $v.podSecurityContext }}
  securityContext: {{ toJson . }}
  {{- end }}
  {{- range splitList " " "serviceAccountName priorityClassName runtimeClassName nodeSelector tolerations affinity topologySpreadConstraints" }}
  {{- if get $v . }}
  {{ . }}: {{ get $v . | toJson }}
  {{- end }}
  {{- end }}
  volumes:
    {{- range $name, $source := $claims }}
    {{- if and (eq $name (get $names $source.claim)) (not (has $source.claim $theirs)) }}
    - name: {{ $name }}
      persistentVolumeClaim:
        claimName: {{ quote $source.claim }}
        readOnly: {{ ne $source.claim (dig "kernels" "claim" "" $claims) }}
    {{- end }}
    {{- end }}
    {{- if $image }}
    - {name: image, image: {reference: {{ trimPrefix "oci://" $v.model.uri | quote }}}}
    {{- end }}
    {{- range $v.volumes }}
    - {{ toJson . }}
    {{- end }}
    {{- range $name, $file := $files }}
    {{- include "kserve-llm.secretVolume" (dict "name" $name "from" $file) | nindent 4 }}
    {{- end }}
    {{- with $v.logitsProcessors.configMap }}
    - {name: processors, configMap: {name: {{ quote . }}}}
    {{- end }}
{{- end }}

{{/* A dict as YAML, less its empty lists. */}}
{{- define "kserve-llm.fields" -}}
{{- $kept := dict }}
{{- range $key, $value := . }}
{{- if or $value (kindIs "bool" $value) }}{{ $_ := set $kept $key $value }}{{ end }}
{{- end }}
{{- toYaml $kept }}
{{- end }}
