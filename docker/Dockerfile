# Two images: DEVICE is cpu or cuda. Build from the repository's root.
ARG DEVICE=cpu

FROM python:3.11-slim-bookworm AS cpu

# torch includes CUDA's libraries, and the container runtime provides the driver. Triton compiles its launcher with gcc.
FROM cpu AS cuda
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*

FROM ${DEVICE}
ARG DEVICE
# An index of torch's CPU builds, which are gigabytes smaller than the default.
ARG TORCH_INDEX=""
# [ray] adds --replicas.
ARG EXTRAS=""

# torch has its own layer, so a change to the code does not reinstall it.
# Its dependencies come from the default index, because TORCH_INDEX may lack their pinned versions.
COPY constraints.txt /src/
RUN pip install --no-cache-dir -c /src/constraints.txt --no-deps ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch \
    && pip install --no-cache-dir -c /src/constraints.txt torch
COPY . /src/
RUN pip install --no-cache-dir -c /src/constraints.txt "/src${EXTRAS}"

RUN useradd --uid 10001 --home-dir /cache --create-home --skel /dev/null stateserve
USER 10001
# Models, and the kernels of both back ends, are cached under HOME.
ENV HOME=/cache
VOLUME /cache

# On this address the server does not start without an API key.
ENV STATESERVE_HOST=0.0.0.0 STATESERVE_PORT=8000 STATESERVE_DEVICE=${DEVICE}
EXPOSE 8000
HEALTHCHECK --interval=15s --timeout=5s --start-period=10m \
    CMD ["python", "-c", "import os, urllib.request as web; web.build_opener(web.ProxyHandler({})).open('http://127.0.0.1:' + os.environ['STATESERVE_PORT'] + '/health')"]
ENTRYPOINT ["stateserve"]
CMD ["serve"]
