# The chart replaces the words in capitals.
- alert: KServeLLMDown
  expr: absent(vllm:cache_config_info{SERIES,num_gpu_blocks!="0"})
  for: 10m
  labels: {severity: critical}
  annotations:
    summary: No replica of {{ $labels.model_name }} has a loaded model, or none is scraped.
- alert: KServeLLMFailing
  expr: >-
    sum by (namespace, model_name) (rate(kserve_llm_finished_sequences_total{SERIES,finish_reason="error"}[5m]))
    / sum by (namespace, model_name) (rate(kserve_llm_finished_sequences_total{SERIES}[5m])) > 0.05
  for: 5m
  labels: {severity: critical}
  annotations:
    summary: More than 5% of the replies of {{ $labels.model_name }} end in an error.
- alert: KServeLLMOverloaded
  expr: sum by (namespace, model_name) (rate(kserve_llm_errors_total{SERIES,error_type="overloaded"}[5m])) > 0
  for: 10m
  labels: {severity: warning}
  annotations:
    summary: The queue of {{ $labels.model_name }} is full, and requests get 429. Add replicas.
- alert: KServeLLMSlowFirstToken
  expr: >-
    histogram_quantile(0.95,
    sum by (namespace, model_name, le) (rate(kserve_llm_time_to_first_token_seconds_bucket{SERIES}[5m])))
    > FIRST_TOKEN_SECONDS
  for: 10m
  labels: {severity: warning}
  annotations:
    summary: One request in 20 waits over FIRST_TOKEN_SECONDS s for the first token of {{ $labels.model_name }}.
- alert: KServeLLMPreempting
  expr: sum by (namespace, model_name) (rate(kserve_llm_preemptions_total{SERIES}[5m])) > 0.1
  for: 15m
  labels: {severity: warning}
  annotations:
    summary: The KV cache of {{ $labels.model_name }} is too small, so work is repeated. Add memory or replicas.
- alert: KServeLLMStaleKeys
  expr: max by (namespace, model_name) (kserve_llm_key_files_stale{SERIES}) > 0
  for: 5m
  labels: {severity: warning}
  annotations:
    summary: A new file of keys or tenants was refused, so {{ $labels.model_name }} takes the old keys. The log says why.
- alert: KServeLLMDroppingLogs
  expr: sum by (namespace, model_name) (rate(kserve_llm_dropped_log_lines_total{SERIES}[5m])) > 0
  for: 5m
  labels: {severity: warning}
  annotations:
    summary: Nothing reads the log of {{ $labels.model_name }} in time, so lines are lost.
