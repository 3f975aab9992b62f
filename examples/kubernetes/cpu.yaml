# A small model on a CPU. Like the other InferenceServices here, it needs the runtime:
#   helm install kserve-llm charts/kserve-llm --set mode=runtime --set image=REGISTRY/kserve-llm:cpu
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: smol
  annotations:
    serving.kserve.io/deploymentMode: Standard
spec:
  predictor:
    timeout: 610  # KServe's 60 s would cut long streams
    terminationGracePeriodSeconds: 625  # the runtime's preStop and drain, and a margin
    enableServiceLinks: false
    model:
      modelFormat: {name: huggingface}
      runtime: kserve-llm
      args: [--model_id=HuggingFaceTB/SmolLM2-360M-Instruct]
      resources:
        requests: {cpu: "4", memory: 8Gi}
        limits: {cpu: "4", memory: 8Gi}
