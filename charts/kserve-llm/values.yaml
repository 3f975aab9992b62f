# kserve:     a runtime and an InferenceService
# runtime:    only the runtime, for InferenceServices that you write
# deployment: a Deployment and a Service, for a cluster without KServe
mode: kserve
runtimeKind: ServingRuntime  # or ClusterServingRuntime

# Required, as no image is published. From the repository's root:
#   docker build --target cpu -t REGISTRY/kserve-llm:cpu . && docker push REGISTRY/kserve-llm:cpu
image: ""
imagePullPolicy: IfNotPresent
imagePullSecrets: []  # [{name: ...}]

# The model is served under the release's name.
model:
  uri: ""  # hf://org/name[:revision], pvc://claim[/folder], s3://bucket/folder or gs://bucket/folder
  ggufFile: ""  # which of several GGUF files, by its name or a type such as Q4_K_M
  quantize: ""  # int8, int4 or fp8, for a model that is not quantized already
  aliases: []  # more names to answer to; "*" is any

draftModel:  # a small model of the same vocabulary, which speeds up a server that has few streams
  uri: ""  # hf://org/name[:revision] or pvc://claim[/folder]
  ggufFile: ""

hfToken:  # for gated and private models on the hub
  secret: ""
  key: HF_TOKEN
apiKeys:  # without them, whoever reaches the Service may use it
  secret: ""
  key: API_KEYS  # its value holds the keys, separated by commas
  asFile: false  # its value has one key a line instead, and running pods follow its changes
tenants:  # teams that share the server, with their keys, weights and limits. Running pods follow its changes
  secret: ""
  key: tenants.yaml

gpu:  # needs the cuda image, and NVIDIA's driver 580 or later on the node
  count: 0
  resource: nvidia.com/gpu
  kernelCache: ""  # pvc://claim[/folder] that user 1000 may write: compiled kernels stay there for the next pod
tensorParallelSize: 0  # 0 splits the model over all of a replica's GPUs

adapters:
  uri: ""  # pvc://claim[/folder], holding <name>/ or <name>/<version>/
  preload: {}  # name: a hub name, or a path under /mnt/adapters
  allowHub: []  # patterns of hub adapters that requests may load, such as my-org/*
  routes: false  # open the routes that load and unload; each call reaches one replica

logitsProcessors:  # this runs the ConfigMap's code
  configMap: ""
  names: []  # file.py:Name

extraArgs: []  # such as --max_model_len=8192
extraEnv: []
envFrom: []  # in deployment mode, a bucket's credentials go here

replicas: 1
# The server sizes its threads, and on a CPU its KV cache, from the limits. Each GPU has a process of its own, so raise
# the memory with gpu.count. In runtime mode, each InferenceService gives its own.
resources:
  requests: {cpu: 4, memory: 8Gi}
  limits: {cpu: 4, memory: 8Gi}
sharedMemory: 2Gi
ports:
  http: 8080
  grpc: 8081

seconds:
  startup: 1800  # to download and load the model
  request: 600  # for one request; the route allows a little more
  preStop: 10  # for proxies to drop a stopping pod, before it refuses requests
  drain: 600  # for its running requests to finish

disruptionBudget:
  enabled: true
  maxUnavailable: 1

autoscaling:  # with KEDA, in kserve mode. `replicas` is the least
  enabled: false
  maxReplicas: 4
  prometheus: ""  # its URL
  sequencesPerReplica: 32  # running plus waiting

monitoring:
  podMonitor: false  # this and the alerts need the Prometheus Operator
  alerts: false
  dashboard: false  # a ConfigMap for Grafana's sidecar
  labels: {}  # by which your Prometheus selects them
  firstTokenSeconds: 5  # the alert's threshold for the 95th percentile
tracing:
  endpoint: ""  # an OTLP collector's HTTP address

serviceAccountName: ""  # in kserve mode, a bucket's credentials hang on it
podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
topologySpreadConstraints: []
