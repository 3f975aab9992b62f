deploymentMode: Knative
knative:
  features: [kubernetes.podspec-persistent-volume-claim, kubernetes.podspec-nodeselector]
  canaryTrafficPercent: 10
image: registry.example/kserve-llm:cpu
model: {uri: "oci://registry.example/models/smol:1"}
adapters: {uri: "pvc://adapters"}
replicas: 0
autoscaling: {enabled: true, maxReplicas: 3}
monitoring: {podMonitor: true, alerts: true, dashboard: true}
podLabels: {team: search}
nodeSelector: {pool: models}
