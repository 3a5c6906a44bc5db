"""The one translation from the spec to Megatron's configs. The precision plugin then adds the dtypes."""

import torch
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig
from megatron.core.transformer import TransformerConfig

from tiercel.spec.layout import ParallelSpec
from tiercel.spec.model import ModelSpec
from tiercel.spec.moe import MoESpec
from tiercel.spec.optimizer import OptimizerSpec


def model_config(model: ModelSpec, moe: MoESpec | None, parallel: ParallelSpec) -> TransformerConfig:
    """Build the config that Megatron's layers and pipeline schedules read. Tiercel's own modules read the spec."""
    expert_ranks, expert_slices = parallel.expert_sizes(moe)
    return TransformerConfig(
        num_layers=model.num_layers,
        hidden_size=model.hidden_size,
        # Megatron wants heads that divide among the tensor ranks, even from a Hawk.
        num_attention_heads=model.num_attention_heads if model.attends else parallel.tensor,
        ffn_hidden_size=model.mlp_width,
        num_moe_experts=moe and moe.num_experts,
        moe_ffn_hidden_size=moe and moe.expert_width(model),
        moe_router_topk=moe.router_topk if moe else 2,
        moe_router_pre_softmax=bool(moe and moe.softmax_first),
        moe_router_dtype="fp32",  # as Tiercel's router is; without it Megatron warns about 32 experts or more
        add_bias_linear=False,  # of the experts
        tensor_model_parallel_size=parallel.tensor,
        sequence_parallel=parallel.splits_sequence,
        pipeline_model_parallel_size=parallel.pipeline,
        context_parallel_size=parallel.context,
        pipeline_dtype=torch.float32,
        batch_p2p_sync=False,  # it would add a host-device sync after every send and receive
        expert_model_parallel_size=expert_ranks,
        expert_tensor_parallel_size=expert_slices,
        # Allocate on the default device and leave the values to model/initialization.py.
        use_cpu_initialization=True,
        perform_initialization=False,
        # Makes Megatron sum losses and gradients instead of averaging them per rank. The training step
        # divides by the global batch's tokens, which no layout changes.
        calculate_per_token_loss=True,
    )


def optimizer_config(optimizer: OptimizerSpec, *, distributed: bool) -> OptimizerConfig:
    """Build Megatron's optimizer config. `distributed` shards the optimizer state, as ZeRO-1 does."""
    return OptimizerConfig(lr=optimizer.lr, clip_grad=optimizer.clip_grad or 0.0, use_distributed_optimizer=distributed)


def ddp_config(
    parallel: ParallelSpec, *, overlap_reduce: bool, overlap_gather: bool, exact: bool
) -> DistributedDataParallelConfig:
    """Build Megatron's DDP config. The parameter all-gather overlaps only under ZeRO with an overlapped reduction."""
    return DistributedDataParallelConfig(
        use_distributed_optimizer=parallel.distributed_optimizer,
        overlap_grad_reduce=overlap_reduce,
        overlap_param_gather=overlap_reduce and overlap_gather and parallel.distributed_optimizer,
        # AdamW's vectorised loop rounds its tail differently. This padding puts the borders of ZeRO's shards at
        # multiples of a vector's length, so only a parameter's own end is ever a tail.
        pad_buckets_for_high_nccl_busbw=exact,
    )
