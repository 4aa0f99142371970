# docker build -t trunkline .                 for a CPU
# docker build -t trunkline --target gpu .    for an NVIDIA GPU

FROM python:3.11-slim-bookworm AS build
# hadolint ignore=DL3008
RUN apt-get update && apt-get install -y --no-install-recommends g++ make && rm -rf /var/lib/apt/lists/*
RUN python -m venv /opt/trunkline
# torch has a layer of its own, which a change to the source does not download again. On x86, the default
# index has its CUDA build. For a far smaller image, give the index of PyTorch's CPU builds.
ARG TORCH=torch==2.13.0
ARG TORCH_INDEX_URL=
RUN /opt/trunkline/bin/pip install --no-cache-dir ${TORCH_INDEX_URL:+--index-url "$TORCH_INDEX_URL"} "$TORCH"
WORKDIR /source
COPY . .
# The kernels are compiled for every instruction set and chosen at run time, so the image can move machines.
RUN /opt/trunkline/bin/pip install --no-cache-dir "$TORCH" ".[embeddings]"

FROM python:3.11-slim-bookworm AS runtime
RUN useradd --uid 10001 --user-group --home-dir /var/cache/trunkline --shell /usr/sbin/nologin trunkline \
    && install -d -o trunkline -g trunkline /var/cache/trunkline /var/lib/trunkline
COPY --from=build /opt/trunkline /opt/trunkline
ENV PATH=/opt/trunkline/bin:$PATH \
    XDG_CACHE_HOME=/var/cache/trunkline \
    TRUNKLINE_HOST=0.0.0.0 \
    TRUNKLINE_PORT=8000
# The first holds downloaded models. The second is for --disk-cache /var/lib/trunkline.
VOLUME ["/var/cache/trunkline", "/var/lib/trunkline"]
EXPOSE 8000
# The port stays closed until the model has been downloaded and loaded.
HEALTHCHECK --start-period=30m --timeout=10s CMD ["python", "-c", "import httpx, os; \
httpx.get('http://127.0.0.1:' + os.environ['TRUNKLINE_PORT'] + '/health', trust_env=False).raise_for_status()"]
ENTRYPOINT ["trunkline"]
CMD ["serve"]

FROM runtime AS gpu
# Triton compiles a launcher for each kernel at run time.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
USER 10001:10001

FROM runtime AS cpu
USER 10001:10001
