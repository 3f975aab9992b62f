apiVersion: v2
name: kserve-llm
description: Serve a language model with kserve-llm, through KServe or as a plain Deployment
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
