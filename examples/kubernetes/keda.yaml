# One replica for each 32 sequences that run or wait. Prometheus must scrape the pods: install the runtime with
# --set monitoring.podMonitor=true.
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: scaled
  annotations:
    serving.kserve.io/deploymentMode: Standard
    serving.kserve.io/autoscalerClass: keda
spec:
  predictor:
    timeout: 610  # KServe's 60 s would cut long streams
    terminationGracePeriodSeconds: 625  # the runtime's preStop and drain, and a margin
    enableServiceLinks: false
    minReplicas: 1  # with no replica there is no queue to scale on
    maxReplicas: 8
    autoScaling:
      metrics:
        - type: External
          external:
            metric:
              backend: prometheus
              serverAddress: http://prometheus.monitoring.svc:9090
              query: >-
                sum(vllm:num_requests_running{namespace="default",model_name="scaled"})
                + sum(vllm:num_requests_waiting{namespace="default",model_name="scaled"})
            target: {type: Value, value: "32"}
    model:
      modelFormat: {name: huggingface}
      runtime: kserve-llm
      args: [--model_id=HuggingFaceTB/SmolLM2-360M-Instruct]
      resources:
        requests: {cpu: "4", memory: 8Gi}
        limits: {cpu: "4", memory: 8Gi}
