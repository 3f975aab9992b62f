# The dashboard's panels, three to a row, with each query under its legend. The chart replaces SERIES.
- title: Sequences
  unit: short
  queries:
    running: sum(vllm:num_requests_running{SERIES})
    waiting: sum(vllm:num_requests_waiting{SERIES})
- title: Tokens a second
  unit: short
  queries:
    prompt: sum(rate(kserve_llm_prompt_tokens_total{SERIES}[$__rate_interval]))
    generated: sum(rate(kserve_llm_generated_tokens_total{SERIES}[$__rate_interval]))
- title: Replies, by finish reason
  unit: reqps
  queries:
    "{{finish_reason}}": sum by (finish_reason) (rate(kserve_llm_finished_sequences_total{SERIES}[$__rate_interval]))
- title: Time in the queue
  unit: s
  queries:
    p50: histogram_quantile(0.5, sum by (le) (rate(kserve_llm_queue_seconds_bucket{SERIES}[$__rate_interval])))
    p95: histogram_quantile(0.95, sum by (le) (rate(kserve_llm_queue_seconds_bucket{SERIES}[$__rate_interval])))
- title: Time to first token
  unit: s
  queries:
    p50: histogram_quantile(0.5, sum by (le) (rate(kserve_llm_time_to_first_token_seconds_bucket{SERIES}[$__rate_interval])))
    p95: histogram_quantile(0.95, sum by (le) (rate(kserve_llm_time_to_first_token_seconds_bucket{SERIES}[$__rate_interval])))
- title: Gap between tokens
  unit: s
  queries:
    p50: histogram_quantile(0.5, sum by (le) (rate(kserve_llm_token_gap_seconds_bucket{SERIES}[$__rate_interval])))
    p95: histogram_quantile(0.95, sum by (le) (rate(kserve_llm_token_gap_seconds_bucket{SERIES}[$__rate_interval])))
- title: Time for a request
  unit: s
  queries:
    p50: histogram_quantile(0.5, sum by (le) (rate(kserve_llm_request_seconds_bucket{SERIES}[$__rate_interval])))
    p95: histogram_quantile(0.95, sum by (le) (rate(kserve_llm_request_seconds_bucket{SERIES}[$__rate_interval])))
- title: KV cache in use
  unit: percentunit
  queries:
    "{{pod}}": max by (pod) (vllm:kv_cache_usage_perc{SERIES})
- title: Work saved
  unit: percentunit
  queries:
    prefix hits: >-
      sum(rate(kserve_llm_prefix_hit_tokens_total{SERIES}[$__rate_interval]))
      / sum(rate(kserve_llm_prefix_queried_tokens_total{SERIES}[$__rate_interval]))
    drafts accepted: >-
      sum(rate(kserve_llm_accepted_draft_tokens_total{SERIES}[$__rate_interval]))
      / sum(rate(kserve_llm_drafted_tokens_total{SERIES}[$__rate_interval]))
- title: Preemptions a second
  unit: short
  queries:
    "{{pod}}": sum by (pod) (rate(kserve_llm_preemptions_total{SERIES}[$__rate_interval]))
- title: Resident adapters
  unit: short
  queries:
    "{{pod}}": max by (pod) (kserve_llm_resident_adapters{SERIES})
- title: Errors
  unit: reqps
  queries:
    "{{error_type}}": sum by (error_type) (rate(kserve_llm_errors_total{SERIES}[$__rate_interval]))
- title: Tokens a second, by tenant
  unit: short
  queries:
    "{{tenant}} prompt": sum by (tenant) (rate(kserve_llm_tenant_prompt_tokens_total{SERIES}[$__rate_interval]))
    "{{tenant}} generated": sum by (tenant) (rate(kserve_llm_tenant_generated_tokens_total{SERIES}[$__rate_interval]))
- title: Sequences, by tenant
  unit: short
  queries:
    "{{tenant}}": sum by (tenant) (kserve_llm_tenant_sequences{SERIES})
- title: Refused with 429, by tenant
  unit: reqps
  queries:
    "{{tenant}} {{error_type}}": >-
      sum by (tenant, error_type)
      (rate(kserve_llm_tenant_errors_total{SERIES,error_type=~"rate_limited|overloaded"}[$__rate_interval]))
