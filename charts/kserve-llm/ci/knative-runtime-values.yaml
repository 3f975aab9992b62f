mode: runtime
deploymentMode: Knative
knative: {protocol: grpc}
image: registry.example/kserve-llm:cpu
