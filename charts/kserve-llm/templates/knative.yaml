{{- /* What Knative's webhook would refuse after Helm has reported success, and what needs the other mode. */}}
{{- $v := .Values }}
{{- $knative := $v.knative | default dict }}
{{- $canary := lt (int (dig "canaryTrafficPercent" 100 $knative)) 100 }}
{{- if not (include "kserve-llm.knative" .) }}
{{- $set := dict "replicas=0" (not $v.replicas) "knative.features" $knative.features "knative.canaryTrafficPercent" $canary }}
{{- $_ := set $set "knative.protocol" (ne (dig "protocol" "http" $knative) "http") }}
{{- $_ := set $set "knative.maxTimeout" (ne (int (dig "maxTimeout" 600 $knative)) 600) }}
{{- range $name, $value := $set }}
{{- if $value }}{{ fail (print $name " needs deploymentMode=Knative") }}{{ end }}
{{- end }}
{{- else }}

{{- if eq $v.mode "deployment" }}
{{- fail "deploymentMode=Knative is KServe's, so it needs mode=kserve or mode=runtime" }}
{{- else if and $canary (eq $v.mode "runtime") }}
{{- fail "mode=runtime serves no model, so knative.canaryTrafficPercent would do nothing: it belongs with your InferenceService" }}
{{- else if $v.autoscaling.prometheus }}
{{- fail "autoscaling.prometheus is for KEDA, which needs deploymentMode=Standard: Knative counts the requests itself" }}
{{- else if ne (int $v.seconds.preStop) 10 }}
{{- fail "seconds.preStop needs deploymentMode=Standard: Knative holds a stopping pod itself" }}
{{- else if gt (int $v.seconds.request) (int $knative.maxTimeout) }}
{{- fail "seconds.request must be at most knative.maxTimeout: raise that and Knative's max-revision-timeout-seconds" }}
{{- else if gt (int $v.seconds.drain) (max 600 $knative.maxTimeout) }}
{{- fail "seconds.drain must be at most knative.maxTimeout: Knative gives a stopping pod as long as a request" }}
{{- else if and (eq $knative.protocol "grpc") $v.monitoring.podMonitor }}
{{- fail "monitoring.podMonitor needs knative.protocol=http: the pod declares one port, and /metrics is on the other" }}
{{- end }}
{{- range $name, $port := $v.ports }}
{{- if has (int $port) (list 8008 8012 8013 8022 9090 9091) }}
{{- fail (print "ports." $name " cannot be " $port ", which Knative's proxy has") }}
{{- end }}
{{- end }}
{{- $fields := dict "podSecurityContext" (omit ($v.podSecurityContext | default dict) "runAsUser" "runAsGroup" "runAsNonRoot" "fsGroup" "supplementalGroups" "seccompProfile") }}
{{- $_ := set $fields "securityContext" (omit (include "kserve-llm.securityContext" . | fromYaml) "runAsUser" "runAsGroup" "runAsNonRoot" "capabilities" "readOnlyRootFilesystem" "allowPrivilegeEscalation" "seccompProfile") }}
{{- range $parent, $refused := $fields }}
{{- range $name, $value := $refused }}
{{- if $value }}{{ fail (print $parent "." $name " needs deploymentMode=Standard: no feature of Knative allows it") }}{{ end }}
{{- end }}
{{- end }}
{{- range $v.extraEnv }}
{{- if has .name (list "PORT" "K_SERVICE" "K_CONFIGURATION" "K_REVISION") }}
{{- fail (print "extraEnv cannot set " .name ", which Knative sets") }}
{{- end }}
{{- end }}
{{- range $v.volumeMounts }}
{{- /* KServe lets a mount take the place of the runtime's, and Knative refuses the volume that is then left over. */}}
{{- if has (clean .mountPath) (list "/tmp" "/dev/shm") }}
{{- fail (print "a mount of your own at " .mountPath " needs deploymentMode=Standard, as the runtime has one there") }}
{{- end }}
{{- end }}

{{- /* From each feature that the pod needs to the value that needs it. */}}
{{- $needs := dict }}
{{- range $name := splitList " " "nodeSelector tolerations affinity topologySpreadConstraints priorityClassName runtimeClassName" }}
{{- if get $v $name }}{{ $_ := set $needs (print "podspec-" (lower $name)) $name }}{{ end }}
{{- end }}
{{- if $v.podSecurityContext }}{{ $_ := set $needs "podspec-securitycontext" "podSecurityContext" }}{{ end }}
{{- if dig "capabilities" "add" list (include "kserve-llm.securityContext" . | fromYaml) }}
{{- $_ := set $needs "containerspec-addcapabilities" "securityContext.capabilities.add" }}
{{- end }}
{{- range $v.extraEnv }}
{{- if or (dig "valueFrom" "fieldRef" "" .) (dig "valueFrom" "resourceFieldRef" "" .) }}
{{- $_ := set $needs "podspec-fieldref" (print "extraEnv's " .name) }}
{{- end }}
{{- end }}
{{- $model := include "kserve-llm.model" . | fromYaml }}
{{- $mounts := $model.container.volumeMounts | default list }}
{{- range $volume := $model.pod.volumes }}
{{- $what := print "the volume " .name }}
{{- with .persistentVolumeClaim }}
{{- $_ := set $needs "podspec-persistent-volume-claim" (print "the claim " .claimName) }}
{{- if not .readOnly }}{{ $_ := set $needs "podspec-persistent-volume-write" (print "writing to the claim " .claimName) }}{{ end }}
{{- end }}
{{- range $kind := keys (omit . "name" "secret" "configMap" "projected" "emptyDir" "persistentVolumeClaim") }}
{{- if not (has $kind (list "hostPath" "csi" "ephemeral" "image")) }}
{{- fail (print $what " is " $kind ", which needs deploymentMode=Standard") }}
{{- end }}
{{- $_ := set $needs (print "podspec-volumes-" (lower $kind)) $what }}
{{- end }}
{{- $mounted := false }}
{{- range $mounts }}
{{- if eq .name $volume.name }}
{{- $mounted = true }}
{{- $writable := and (pick $volume "emptyDir" "persistentVolumeClaim" "ephemeral") (not ($volume.persistentVolumeClaim).readOnly) }}
{{- if not (or .readOnly $writable) }}
{{- fail (print "Knative needs readOnly: true on each mount of " $what) }}
{{- end }}
{{- if .mountPropagation }}{{ $_ := set $needs "podspec-volumes-mount-propagation" $what }}{{ end }}
{{- end }}
{{- end }}
{{- if not $mounted }}{{ fail (print "Knative needs a mount of " $what ", in volumeMounts") }}{{ end }}
{{- end }}
{{- $missing := list }}
{{- range $feature, $what := $needs }}
{{- if not (has (print "kubernetes." $feature) $knative.features) }}
{{- $missing = append $missing (print $what " needs kubernetes." $feature) }}
{{- end }}
{{- end }}
{{- if $missing }}
{{- fail (print (join "; " $missing) ". Enable each in Knative's config-features and list it in knative.features, or use deploymentMode=Standard") }}
{{- end }}
{{- end }}
