# A tenth of the requests go to new weights. Both answer to one name, and V2 replies carry model_version.
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: rollout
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
      storageUri: s3://models/smol/1
      args: [--model_version=1]
      resources:
        requests: {cpu: "4", memory: 8Gi}
        limits: {cpu: "4", memory: 8Gi}
  canary:
    - trafficPercent: 10
      predictor:
        name: next
        minReplicas: 1
        timeout: 610
        terminationGracePeriodSeconds: 625
        enableServiceLinks: false
        model:
          name: kserve-container
          modelFormat: {name: huggingface}
          runtime: kserve-llm
          storageUri: s3://models/smol/2
          args: [--model_name=rollout, --model_version=2]
          resources:
            requests: {cpu: "4", memory: 8Gi}
            limits: {cpu: "4", memory: 8Gi}
