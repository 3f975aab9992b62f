# docker build --target cpu  --build-arg TORCH_INDEX=URL -t kserve-llm:cpu .
# docker build --target cuda -t kserve-llm:cuda .
#
# The cpu target is for amd64 and arm64. On arm64 pip compiles psutil, whose pinned version has no wheel for it.
# TORCH_INDEX is the index that PyTorch's install page gives for a build. Without it pip takes the default build,
# which brings its own CUDA libraries: right for the cuda target, and several GB too many for the cpu one.
# That build uses CUDA 13, so the node needs NVIDIA's driver 580 or later. For drivers from 525, take a CUDA 12 index.
ARG PYTHON=3.11

FROM python:${PYTHON}-bookworm AS build
ARG TORCH_INDEX=""
ARG EXTRAS=storage,tracing
ENV VIRTUAL_ENV=/venv
ENV PATH="$VIRTUAL_ENV/bin:$PATH"
WORKDIR /source
COPY constraints.txt ./
RUN python -m venv "$VIRTUAL_ENV" \
    && pip install --no-cache-dir --constraint constraints.txt ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch
COPY . ./
# A plain install goes on without the kernels if they fail to compile. An image must not.
RUN pip install --no-cache-dir --constraint constraints.txt ".[$EXTRAS]" \
    && case "$(uname -m)" in x86_64) names="avx2 avx512";; aarch64) names="neon i8mm";; *) names="";; esac \
    && for name in $names; do \
        ls "$VIRTUAL_ENV"/lib/*/site-packages/kserve_llm/kernels/cpu/"_$name.abi3.so" || exit; \
    done

FROM python:${PYTHON}-slim-bookworm AS base
# Debian keeps only a package's newest version, so a pinned one would stop building.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends libgomp1 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 1000 --no-create-home --home-dir /tmp server
COPY --from=build /venv /venv
ENV PATH="/venv/bin:$PATH" HOME=/tmp HF_HOME=/tmp/huggingface PYTHONUNBUFFERED=1
EXPOSE 8080 8081
ENTRYPOINT ["python", "-m", "kserve_llm"]

FROM base AS cuda
LABEL org.opencontainers.image.description="kserve-llm for NVIDIA GPUs. The default torch uses CUDA 13, which needs driver 580 or later."
# Triton compiles a launcher for each kernel at start-up.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
# Some clusters mount the driver in /usr/local/nvidia.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 1000

FROM base AS cpu
USER 1000
