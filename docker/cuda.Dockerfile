# Tiercel for NVIDIA GPUs, with Transformer Engine. From the repository's root:
#   docker build --file docker/cuda.Dockerfile --tag tiercel:cuda .
# BASE has Python 3.12 and the CUDA toolkit, in the major version of constraints.txt's torch. It has no cuDNN, which
# Transformer Engine would load beside the one that comes with torch.
ARG BASE=nvidia/cuda:13.0.2-devel-ubuntu24.04
FROM ${BASE}

# KubeRay starts Ray through bash. Triton compiles its launchers with gcc and Python's headers.
# Without the verbs libraries NCCL falls back to TCP. The RDMA overlay's probes and hooks read the home folder as a
# root with no privileges.
RUN apt-get update \
 && apt-get install --yes --no-install-recommends \
      bash ca-certificates g++ ibverbs-providers ibverbs-utils libibverbs1 librdmacm1 procps python3-dev python3-venv \
 && rm -rf /var/lib/apt/lists/* \
 && useradd --uid 1000 --non-unique --create-home tiercel \
 && chmod 755 /home/tiercel \
 && install --directory --owner tiercel /tiercel \
 && python3 -m venv /opt/tiercel \
 && echo 'export PATH=/opt/tiercel/bin:$PATH' > /etc/profile.d/tiercel.sh
ENV PATH=/opt/tiercel/bin:$PATH PIP_NO_CACHE_DIR=1

# The dependencies are a layer of their own, which a change to the code leaves alone. The build fails unless torch,
# Transformer Engine and megatron-core load together.
COPY pyproject.toml constraints.txt /src/
COPY docker/install-cuda-stack /src/docker/
RUN /src/docker/install-cuda-stack

COPY README.md /src/
COPY service /src/service
COPY workers /src/workers
RUN pip install --no-deps /src

USER 1000
WORKDIR /home/tiercel
ENV HOME=/home/tiercel TIERCEL_HOME=/tiercel/home RAY_USAGE_STATS_ENABLED=0
# Without this file, Ray asks the cloud's metadata service who it is.
RUN echo '{}' > ray_bootstrap_config.yaml
EXPOSE 8000
CMD ["tiercel", "serve", "--host", "0.0.0.0"]
