mode: runtime
runtimeKind: ClusterServingRuntime
image: registry.example/kserve-llm:cpu
monitoring: {podMonitor: true}
