# Replicas behind the Gateway API inference extension, whose endpoint picker routes by load, prefix and adapter.
# It needs no runtime. Put your own image below.
apiVersion: serving.kserve.io/v1alpha2
kind: LLMInferenceService
metadata:
  name: routed
spec:
  model:
    uri: hf://Qwen/Qwen3-8B
    name: qwen
  replicas: 3
  router:
    gateway: {}
    route: {}
    scheduler: {}
  template:
    terminationGracePeriodSeconds: 630  # KServe's preStop of 15 s, the drain, and a margin
    enableServiceLinks: false
    containers:
      - name: main
        image: registry.example/kserve-llm:cuda
        # In place of KServe's script, which starts vLLM. The flags that KServe adds for adapters and tracing work.
        command: [python, -m, kserve_llm, serve, /mnt/models]
        args: [--served-model-name, qwen, publishers/default/models/qwen, --port=8000, --device=cuda, --grace_period=600]
        livenessProbe:  # KServe's default, /health, also fails while the server drains
          httpGet: {path: /v2/health/live, port: 8000}
        resources:
          requests: {cpu: "4", memory: 16Gi, nvidia.com/gpu: "1"}
          limits: {cpu: "4", memory: 16Gi, nvidia.com/gpu: "1"}
