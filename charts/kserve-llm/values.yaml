# kserve:     a runtime and an InferenceService
# runtime:    only the runtime, for InferenceServices that you write
# deployment: a Deployment and a Service, for a cluster without KServe
mode: kserve
runtimeKind: ServingRuntime  # or ClusterServingRuntime
deploymentMode: Standard  # or Knative, which is KServe's default and can scale to zero

knative:  # for deploymentMode: Knative
  features: []  # those that your config-features enables, such as kubernetes.podspec-nodeselector
  maxTimeout: 600  # your max-revision-timeout-seconds
  protocol: http  # or grpc: Knative routes to one port
  canaryTrafficPercent: 100  # what an upgrade's pods get; the rest stays with the last ones

# A published chart knows its own images, and takes the cuda one where gpu.count is set. From a clone, build one:
#   docker build --target cpu -t REGISTRY/kserve-llm:cpu . && docker push REGISTRY/kserve-llm:cpu
image: ""
imagePullPolicy: IfNotPresent
imagePullSecrets: []  # [{name: ...}]

# The model is served under the release's name.
model:
  uri: ""  # hf://org/name[:revision], pvc://claim[/folder], oci://image, s3://bucket/folder or gs://bucket/folder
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

replicas: 1  # with Knative, 0 lets it scale to zero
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
  request: 600  # for one request; the route allows 10 more, so under knative.maxTimeout this may lose 10
  preStop: 10  # for proxies to drop a stopping pod, before it refuses requests; Knative does this itself
  drain: 600  # for its running requests to finish

disruptionBudget:
  enabled: true
  maxUnavailable: 1

autoscaling:  # in kserve mode: by KEDA, or by Knative itself. `replicas` is the least
  enabled: false
  maxReplicas: 4
  prometheus: ""  # its URL, for KEDA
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
podLabels: {}
podSecurityContext: {}
securityContext: {}  # changes to the container's, which meets the restricted standard; null removes a field
priorityClassName: ""
runtimeClassName: ""
volumes: []
volumeMounts: []
nodeSelector: {}
tolerations: []
affinity: {}
topologySpreadConstraints: []
