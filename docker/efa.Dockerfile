# The CUDA image for AWS, whose Elastic Fabric Adapter NCCL reaches through libfabric and a plug-in, not through verbs.
# From the repository's root, with AWS's EFA installer (1.42 or later, which has that plug-in) unpacked in a folder:
#   docker build --file docker/efa.Dockerfile --build-context installer=aws-efa-installer --tag tiercel:efa .
ARG BASE=tiercel:cuda
FROM ${BASE}

# The kernel module and the limit on locked memory are the node's.
USER root
RUN --mount=from=installer,target=/installer,readwrite \
    cd /installer \
 && apt-get update \
 && ./efa_installer.sh --yes --skip-kmod --skip-limit-conf --no-verify \
 && rm -rf /var/lib/apt/lists/* \
 && plugin=$(find /opt/amazon -name libnccl-net.so -print -quit) \
 && test -n "$plugin" \
 && dirname "$plugin" > /etc/ld.so.conf.d/nccl-net.conf \
 && ldconfig
USER 1000
