# Targets: cpu, and cuda, which is the default. BASE is any Debian or Ubuntu with Python 3.11+.
ARG BASE=debian:bookworm-slim
ARG RUST=rust:1.95-slim-bookworm

FROM ${RUST} AS rust

FROM ${BASE} AS python
# Debian drops old versions from its mirrors, so pins would break the build.
# hadolint ignore=DL3008
RUN apt-get update \
 && apt-get install -y --no-install-recommends ca-certificates python3 python3-venv \
 && rm -rf /var/lib/apt/lists/* \
 && python3 -m venv /opt/embank \
 && /opt/embank/bin/pip install --no-cache-dir 'pip>=25.1' \
 && useradd --uid 10001 --home-dir /tmp embank \
 && install -d -o embank /store /var/cache/embank
ENV PATH=/opt/embank/bin:$PATH \
    EMBANK_LISTEN=0.0.0.0:50051 \
    EMBANK_METRICS_LISTEN=0.0.0.0:9464 \
    EMBANK_CACHE_DIR=/var/cache/embank \
    TRITON_CACHE_DIR=/tmp/triton
EXPOSE 50051 9464
HEALTHCHECK --interval=10s --start-period=5m \
  CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 9464); c.request('GET', '/healthz'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["embank-server"]
CMD ["serve", "/store"]
COPY pyproject.toml /src/

FROM python AS wheel
COPY --from=rust /usr/local/rustup /usr/local/rustup
COPY --from=rust /usr/local/cargo /usr/local/cargo
ENV PATH=/usr/local/cargo/bin:$PATH RUSTUP_HOME=/usr/local/rustup EMBANK_NATIVE=require
# hadolint ignore=DL3008
RUN apt-get update \
 && apt-get install -y --no-install-recommends gcc libc6-dev \
 && rm -rf /var/lib/apt/lists/*
COPY . /src
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /dist /src

FROM python AS cpu
# The `server-cpu`, `s3` and `tracing` extras, at pinned versions: no torch and no CUDA.
RUN pip install --no-cache-dir --group /src/pyproject.toml:image
COPY --from=wheel /dist /src/deploy/install-in-image.sh /src/
RUN sh /src/install-in-image.sh
USER 10001

# It has CUDA 13, which needs NVIDIA's driver 580 or later. For CUDA 12 and drivers from 525 on:
#   --build-arg PIP_EXTRA_INDEX_URL=https://download.pytorch.org/whl/cu126
FROM python AS cuda
ARG PIP_EXTRA_INDEX_URL
# The GPUs to compile the kernels for, such as 90 for sm_90. Others compile them as they start.
ARG GPU_ARCHS="80 86 89 90"
# Triton compiles its launchers with these. Torch's wheels bring CUDA itself.
# hadolint ignore=DL3008
RUN apt-get update \
 && apt-get install -y --no-install-recommends gcc libc6-dev python3-dev \
 && rm -rf /var/lib/apt/lists/* \
 && pip install --no-cache-dir --group /src/pyproject.toml:image-cuda
COPY --from=wheel /dist /src/deploy/install-in-image.sh /src/
RUN sh /src/install-in-image.sh
# GKE mounts the driver there, and does not tell the linker.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 10001
