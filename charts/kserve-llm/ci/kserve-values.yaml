image: registry.example/kserve-llm:cuda
imagePullSecrets: [{name: registry}]
model:
  uri: hf://Qwen/Qwen3-32B:main
  aliases: [gpt-3.5-turbo-instruct, qwen]
hfToken: {secret: hub}
apiKeys: {secret: keys}
tenants: {secret: tenants}
gpu: {count: 2, kernelCache: pvc://kernels}
resources: {requests: {cpu: 8, memory: 32Gi}, limits: {cpu: 8, memory: 32Gi}}
adapters:
  uri: pvc://adapters/qwen
  preload: {sql: /mnt/adapters/sql}
  allowHub: [my-org/*]
  routes: true
logitsProcessors: {configMap: processors, names: ["words.py:BanWords"]}
extraArgs: [--max_model_len=8192]
extraEnv: [{name: TZ, value: UTC}]
replicas: 2
autoscaling: {enabled: true, prometheus: "http://prometheus.monitoring.svc:9090"}
monitoring: {podMonitor: true, alerts: true, dashboard: true, labels: {release: prometheus}}
tracing: {endpoint: "http://collector.monitoring.svc:4318"}
podAnnotations: {team: search}
nodeSelector: {accelerator: h100}
tolerations: [{key: nvidia.com/gpu, operator: Exists}]
podLabels: {team: search}
podSecurityContext: {fsGroup: 1000}
priorityClassName: serving
volumes: [{name: template, configMap: {name: template}}]
volumeMounts: [{name: template, mountPath: /mnt/template, readOnly: true}]
runtimeClassName: nvidia
