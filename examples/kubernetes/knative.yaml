# A service as the stock runtime has it, with one line added. It scales to zero. The runtime must be Knative's:
#   helm install kserve-llm charts/kserve-llm --set mode=runtime --set deploymentMode=Knative --set image=...
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: moved
  annotations:
    serving.kserve.io/deploymentMode: Knative
spec:
  predictor:
    minReplicas: 0
    timeout: 600
    model:
      modelFormat: {name: huggingface}
      runtime: kserve-llm  # the one line
      storageUri: oci://registry.example/models/smol:1
      args: [--max-model-len=1024, --enforce-eager, --enable-auto-tool-choice, --tool-call-parser=hermes]
      resources:
        requests: {cpu: "4", memory: 8Gi}
        limits: {cpu: "4", memory: 8Gi}
