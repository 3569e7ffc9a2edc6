# From the repository's root:
#   docker build -f deploy/Dockerfile -t fmha-serve .
#   docker build -f deploy/Dockerfile -t fmha-serve-router --target router .

FROM python:3.12-slim AS router
RUN pip install --no-cache-dir sglang-router==0.3.2
USER 10001:10001
EXPOSE 30000 29000
# The circuit breaker counts a client's bad request against the replica, so it is off. Health checks find a
# dead replica within about two seconds instead, and the retries of a request span longer than that.
ENTRYPOINT ["python", "-m", "sglang_router.launch_router", \
    "--policy=cache_aware", "--history-backend=none", "--log-level=warn", "--max-payload-size=16777216", \
    "--disable-circuit-breaker", "--health-check-interval-secs=1", "--health-failure-threshold=2", \
    "--retry-max-retries=6", "--retry-initial-backoff-ms=400"]

# `warm` needs nvcc and gcc, and has to run in the image that serves.
FROM nvidia/cuda:13.0.1-devel-ubuntu24.04 AS server
# Ubuntu withdraws a package's old versions, so a pin would break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends curl python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/venv \
    && install -d -o 10001 -g 10001 /models /kernels
ENV PATH=/opt/venv/bin:$PATH
ARG TORCH_VERSION=2.11.0
RUN pip install --no-cache-dir "torch==${TORCH_VERSION}"
COPY . /opt/source
RUN pip install --no-cache-dir "torch==${TORCH_VERSION}" "/opt/source[cuda]"
# The user has no entry in /etc/passwd, and torch asks for a name.
ENV HOME=/tmp USER=fmha-serve HF_HUB_CACHE=/models
USER 10001:10001
EXPOSE 8000
ENTRYPOINT ["fmha-serve"]
