# On a tag such as v0.1.0, publishes both images and the chart among the packages of the repository's owner.
# The repository variable REGISTRY holds the host of GitHub's container registry.
name: release

on:
  push:
    tags: ["v[0-9]+.[0-9]+.[0-9]+"]

permissions:
  contents: read

env:
  REGISTRY: ${{ vars.REGISTRY }}

jobs:
  names:
    runs-on: ubuntu-latest
    outputs:
      owner: ${{ steps.names.outputs.owner }}
      version: ${{ steps.names.outputs.version }}
    steps:
      - uses: actions/checkout@v4
      - id: names
        run: |
          : "${REGISTRY:?set this repository variable to the host of the container registry of GitHub}"
          version=${GITHUB_REF_NAME#v}
          if ! grep -qxF "version = \"$version\"" pyproject.toml; then
            echo "the tag is $GITHUB_REF_NAME, but pyproject.toml has another version" >&2
            exit 1
          fi
          echo "owner=$REGISTRY/${GITHUB_REPOSITORY_OWNER,,}" >> "$GITHUB_OUTPUT"
          echo "version=$version" >> "$GITHUB_OUTPUT"

  serves:
    needs: names
    uses: ./.github/workflows/image.yml

  images:
    needs: [names, serves]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    permissions: {contents: read, packages: write}
    strategy:
      matrix:
        include:
          - {target: cpu, runner: ubuntu-latest, suffix: cpu-amd64}
          - {target: cpu, runner: ubuntu-24.04-arm, suffix: cpu-arm64}
          - {target: cuda, runner: ubuntu-latest, suffix: cuda}
    env:
      IMAGE: ${{ needs.names.outputs.owner }}/kserve-llm:${{ needs.names.outputs.version }}-${{ matrix.suffix }}
      TARGET: ${{ matrix.target }}
      TORCH_INDEX: ${{ matrix.target == 'cpu' && vars.TORCH_CPU_INDEX || '' }}
    steps:
      - uses: actions/checkout@v4
      - name: Build
        run: |
          docker build --target "$TARGET" --build-arg TORCH_INDEX --tag "$IMAGE" \
            --label "org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" .
      - name: Push
        env:
          TOKEN: ${{ github.token }}
        run: |
          docker login "$REGISTRY" --username "$GITHUB_ACTOR" --password-stdin <<< "$TOKEN"
          docker push "$IMAGE"

  chart:
    needs: [names, images]
    runs-on: ubuntu-latest
    permissions: {contents: read, packages: write}
    env:
      OWNER: ${{ needs.names.outputs.owner }}
      VERSION: ${{ needs.names.outputs.version }}
    steps:
      - uses: actions/checkout@v4
      - id: package
        run: |
          echo "annotations: {kserve-llm/images: \"$OWNER/kserve-llm\"}" >> charts/kserve-llm/Chart.yaml
          helm package charts/kserve-llm --version "$VERSION" --app-version "$VERSION"
      - name: Join the CPU images under one tag, and push the chart
        env:
          TOKEN: ${{ github.token }}
        run: |
          docker login "$REGISTRY" --username "$GITHUB_ACTOR" --password-stdin <<< "$TOKEN"
          cpu=$OWNER/kserve-llm:$VERSION-cpu
          docker buildx imagetools create --tag "$cpu" "$cpu-amd64" "$cpu-arm64"
          helm registry login "$REGISTRY" --username "$GITHUB_ACTOR" --password-stdin <<< "$TOKEN"
          helm push "kserve-llm-$VERSION.tgz" "oci://$OWNER/charts"
