"""Warnings that the pinned dependencies give about each other, and that a user can do nothing about."""

import logging
import warnings

# Message, and the module that gives it.
_NOISE = (
    ("(Transformer Engine and Apex are|Apex is) not installed", r"megatron\."),  # for code that is not used
    (r"absl\.logging is not installed|MimoModelConfig is experimental", r"megatron\."),  # the same
    ("full scope is deprecated", r"megatron\."),  # its own default
    (r"The \.grad attribute of a Tensor that is not a leaf", r"megatron\."),  # its optimizer's shards
    (r"`torch\.distributed\.(reduce_scatter|all_gather_into)_tensor` is deprecated", r"(torch|megatron)\."),
    # Lightning's barriers name no device. The current one is right, as every worker sets its own first.
    (r"barrier\(\): using the device under current context", r"torch\."),
    (r"`isinstance\(treespec, LeafSpec\)` is deprecated", ""),
)


def silence_noise() -> None:
    for message, module in _NOISE:
        warnings.filterwarnings("ignore", message=message, module=module)
    # Megatron imports that module, and it complains wherever nvcc is installed without a GPU.
    logging.getLogger("torch.utils.cpp_extension").addFilter(lambda record: "No CUDA runtime" not in str(record.msg))
    # The layout that it then computes is the one that it asks its caller to compute.
    ddp = logging.getLogger("megatron.core.distributed.distributed_data_parallel")
    ddp.addFilter(lambda record: "full_param_layout not provided" not in str(record.msg))
