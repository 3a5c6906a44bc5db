# Tiercel for CPUs: the service, a Ray head or a Ray worker. From the repository's root:
#   docker build --file docker/cpu.Dockerfile --tag tiercel:cpu .
# BASE is a Debian or Ubuntu whose python3 is 3.11 or 3.12.
ARG BASE=debian:bookworm-slim
FROM ${BASE}

# KubeRay starts Ray through bash. torch.compile needs a C++ compiler and Python's headers.
RUN apt-get update \
 && apt-get install --yes --no-install-recommends bash ca-certificates g++ procps python3-dev python3-venv \
 && rm -rf /var/lib/apt/lists/* \
 && useradd --uid 1000 --create-home tiercel \
 && install --directory --owner tiercel /tiercel \
 && python3 -m venv /opt/tiercel \
 && echo 'export PATH=/opt/tiercel/bin:$PATH' > /etc/profile.d/tiercel.sh
ENV PATH=/opt/tiercel/bin:$PATH PIP_NO_CACHE_DIR=1

# The dependencies are a layer of their own, which a change to the code leaves alone.
# TORCH_SOURCE holds pip's options for finding torch's CPU build, which is several gigabytes smaller.
ARG TORCH_SOURCE=""
COPY pyproject.toml constraints.txt /src/
RUN python -c 'import tomllib; project = tomllib.load(open("/src/pyproject.toml", "rb"))["project"]; \
extras = project["optional-dependencies"]; print(*project["dependencies"], *extras["mlflow"], *extras["wandb"], sep="\n")' > /src/requirements.txt \
 && pip install ${TORCH_SOURCE} --constraint /src/constraints.txt --requirement /src/requirements.txt

COPY README.md /src/
COPY service /src/service
COPY workers /src/workers
RUN pip install --no-deps /src

USER 1000
WORKDIR /home/tiercel
ENV TIERCEL_HOME=/tiercel/home RAY_USAGE_STATS_ENABLED=0
# Without this file, Ray asks the cloud's metadata service who it is.
RUN echo '{}' > ray_bootstrap_config.yaml
EXPOSE 8000
CMD ["tiercel", "serve", "--host", "0.0.0.0"]
