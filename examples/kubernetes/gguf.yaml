# One GGUF file of a repository that has many. Only that file is downloaded. It needs the runtime, as cpu.yaml says.
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: smol-gguf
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
      args: [--model_id=HuggingFaceTB/SmolLM2-1.7B-Instruct-GGUF, --gguf_file=Q4_K_M]
      resources:
        requests: {cpu: "4", memory: 8Gi}
        limits: {cpu: "4", memory: 8Gi}
