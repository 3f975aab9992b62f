# A model split over two GPUs, with a hub token from a Secret. The runtime needs the CUDA image.
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: qwen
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
      args: [--model_id=Qwen/Qwen3-32B, --device=cuda, --tensor_parallel_size=2]
      env:
        - name: HF_TOKEN
          valueFrom:
            secretKeyRef: {name: hub, key: HF_TOKEN, optional: true}
      resources:
        requests: {cpu: "8", memory: 32Gi, nvidia.com/gpu: "2"}
        limits: {cpu: "8", memory: 32Gi, nvidia.com/gpu: "2"}
