{{- /* What values.schema.json cannot say, or cannot explain. */}}
{{- $v := .Values }}
{{- if not (include "kserve-llm.image" .) }}
{{- fail "image is required, as only a published chart knows its own. Build and push one: docker build --target cpu -t REGISTRY/kserve-llm:cpu . (or --target cuda), then pass --set image=REGISTRY/kserve-llm:cpu" }}
{{- end }}
{{- if and (ne $v.mode "runtime") (not $v.model.uri) }}
{{- fail "model.uri is required, such as --set model.uri=hf://HuggingFaceTB/SmolLM2-360M-Instruct" }}
{{- end }}
{{- if eq $v.mode "runtime" }}
{{- $set := dict "replicas" (ne (int $v.replicas) 1) }}
{{- range splitList " " "model.uri model.ggufFile model.quantize model.aliases draftModel.uri hfToken.secret apiKeys.secret tenants.secret gpu.count gpu.kernelCache adapters.uri adapters.preload adapters.allowHub adapters.routes logitsProcessors.configMap monitoring.alerts monitoring.dashboard" }}
{{- $path := splitList "." . }}
{{- $_ := set $set . (index (get $v (first $path) | default dict) (last $path)) }}
{{- end }}
{{- range splitList " " "tensorParallelSize extraArgs extraEnv envFrom serviceAccountName podAnnotations podLabels podSecurityContext priorityClassName runtimeClassName volumes volumeMounts nodeSelector tolerations affinity topologySpreadConstraints" }}
{{- $_ := set $set . (index $v .) }}
{{- end }}
{{- range $name, $value := $set }}
{{- if $value }}
{{- fail (print "mode=runtime serves no model, so " $name " would do nothing: it belongs with your InferenceService") }}
{{- end }}
{{- end }}
{{- end }}
{{- range $name, $_ := include "kserve-llm.selector" . | fromYaml }}
{{- if hasKey ($v.podLabels | default dict) $name }}
{{- fail (print "podLabels cannot set " $name ", by which the chart finds its pods") }}
{{- end }}
{{- end }}
{{- /* Two volumes of one name would be merged by KServe, and one named as its own would take the model's place. */}}
{{- $taken := list "tmp" "shm" "kserve-pvc-source" "kserve-provision-location" }}
{{- range (include "kserve-llm.model" . | fromYaml).pod.volumes }}
{{- if has .name $taken }}
{{- fail (print "volumes has the name " .name ", which is taken") }}
{{- end }}
{{- $taken = append $taken .name }}
{{- end }}
{{- range $v.volumeMounts }}
{{- if not (has .name $taken) }}
{{- fail (print "volumeMounts names " .name ", which is not in volumes") }}
{{- end }}
{{- end }}
{{- if and $v.gpu.count (gt (int $v.tensorParallelSize) (int $v.gpu.count)) }}
{{- fail "tensorParallelSize must be at most gpu.count" }}
{{- end }}
{{- if and $v.draftModel.ggufFile (not $v.draftModel.uri) }}
{{- fail "draftModel.ggufFile needs draftModel.uri" }}
{{- end }}
{{- if and $v.apiKeys.asFile (not $v.apiKeys.secret) }}
{{- fail "apiKeys.asFile needs apiKeys.secret" }}
{{- end }}
{{- if and $v.logitsProcessors.names (not $v.logitsProcessors.configMap) }}
{{- fail "logitsProcessors.names needs logitsProcessors.configMap, which holds the files" }}
{{- end }}
{{- if $v.autoscaling.enabled }}
{{- if ne $v.mode "kserve" }}
{{- fail "autoscaling needs mode=kserve" }}
{{- else if not (or $v.autoscaling.prometheus (include "kserve-llm.knative" .)) }}
{{- fail "autoscaling.prometheus is required: the URL of the Prometheus that scrapes the model" }}
{{- else if lt (int $v.autoscaling.maxReplicas) (int $v.replicas) }}
{{- fail "autoscaling.maxReplicas must be at least replicas" }}
{{- end }}
{{- end }}
