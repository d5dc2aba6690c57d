# One image for the head, the CPU workers and the GPU workers. torch's wheel brings CUDA; the host brings the driver.
# From the repository's root: docker build -f cluster/Dockerfile -t YOUR-REGISTRY/modelyard:0.1.0 .
FROM python:3.11-slim-bookworm

# g++ builds a replica's CPU kernels, and Triton's launchers on a GPU. KubeRay's probes call wget. The cluster launcher's
# head sets up its workers with ssh and rsync.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ git openssh-client rsync wget \
    && rm -rf /var/lib/apt/lists/*

# Into the system's Python: KubeRay starts Ray from a login shell, which resets PATH, and Ray would copy a whole virtual
# environment for each handler with a requirements.txt. boto3 is for the launcher's autoscaler on AWS.
ARG EXTRAS=adapters,sentencepiece
COPY pyproject.toml README.md LICENSE /tmp/modelyard/
COPY deployments /tmp/modelyard/deployments
RUN pip install --no-cache-dir "/tmp/modelyard[${EXTRAS}]" boto3 && rm -rf /tmp/modelyard

RUN useradd --create-home --uid 1000 --shell /bin/bash ray && install --directory --owner ray --group ray /models
USER 1000
WORKDIR /home/ray
ENV HF_HOME=/models HF_HUB_DISABLE_TELEMETRY=1 RAY_USAGE_STATS_ENABLED=0

EXPOSE 8000
# On one machine: mount a Serve config with `host: 0.0.0.0` at /home/ray/serve_config.yaml.
CMD ["modelyard", "serve", "--verbose", "serve_config.yaml"]
