# One base model, and every LoRA adapter on a volume. A request names one as its model or its adapter_id.
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: tuned
  annotations:
    serving.kserve.io/deploymentMode: Standard
spec:
  predictor:
    timeout: 610  # KServe's 60 s would cut long streams
    terminationGracePeriodSeconds: 625  # the runtime's preStop and drain, and a margin
    enableServiceLinks: false
    volumes:
      - name: adapters
        persistentVolumeClaim: {claimName: adapters, readOnly: true}
    model:
      modelFormat: {name: huggingface}
      runtime: kserve-llm
      storageUri: pvc://models/smol
      args: [--adapter_dir=/mnt/adapters, --adapter_memory=1Gi]
      volumeMounts:
        - {name: adapters, mountPath: /mnt/adapters, readOnly: true}
      resources:
        requests: {cpu: "4", memory: 8Gi}
        limits: {cpu: "4", memory: 8Gi}
