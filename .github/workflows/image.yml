# Builds the images, and serves a model from the CPU ones. It pushes nothing: release.yml does, after this.
name: image

on:
  push:
    branches: [main]
  pull_request:
    paths: [Dockerfile, .dockerignore, constraints.txt, pyproject.toml, setup.*, .github/workflows/image.yml]
  workflow_call:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - {target: cpu, runner: ubuntu-latest, kernels: avx2}
          - {target: cpu, runner: ubuntu-24.04-arm, kernels: neon}
          - {target: cpu, runner: ubuntu-24.04-arm, kernels: i8mm}
          - {target: cuda, runner: ubuntu-latest}
    steps:
      - uses: actions/checkout@v4
      - name: Build
        env:
          TARGET: ${{ matrix.target }}
          # A repository variable, with the address of PyTorch's CPU index. Without it the image is only larger.
          TORCH_INDEX: ${{ matrix.target == 'cpu' && vars.TORCH_CPU_INDEX || '' }}
        run: docker build --target "$TARGET" --build-arg TORCH_INDEX --tag "kserve-llm:$TARGET" .
      - name: Serve a model as the chart does
        if: matrix.target == 'cpu'
        run: |
          docker run --detach --name server --read-only --tmpfs /tmp --cap-drop ALL \
            --publish 127.0.0.1:8080:8080 kserve-llm:cpu \
            --model_id HuggingFaceTB/SmolLM2-135M-Instruct --model_name smol --kernels ${{ matrix.kernels }}
          trap 'docker logs server' EXIT
          curl --fail --retry 60 --retry-delay 5 --retry-all-errors http://127.0.0.1:8080/v2/health/ready
          curl --fail http://127.0.0.1:8080/v2/models/smol/generate -d '{"text_input": "Hello"}'
