mode: deployment
image: registry.example/kserve-llm:cpu
model: {uri: "s3://models/smol"}
envFrom: [{secretRef: {name: bucket}}]
apiKeys: {secret: keys, asFile: true}
tenants: {secret: tenants}
adapters: {uri: "pvc://adapters"}
replicas: 2
disruptionBudget: {maxUnavailable: 50%}
monitoring: {podMonitor: true, alerts: true, dashboard: true}
serviceAccountName: models
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector: {matchLabels: {app.kubernetes.io/name: kserve-llm}}
podLabels: {team: search}
podSecurityContext: {fsGroup: 1000}
volumes: [{name: template, configMap: {name: template}}]
volumeMounts: [{name: template, mountPath: /mnt/template, readOnly: true}]
