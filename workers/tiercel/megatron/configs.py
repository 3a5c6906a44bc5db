"""The one translation from the spec to Megatron's configs. The precision plugin then adds the types."""

from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig
from megatron.core.transformer import TransformerConfig

from tiercel.spec.model import ModelSpec
from tiercel.spec.optimizer import OptimizerSpec


def model_config(model: ModelSpec) -> TransformerConfig:
    return TransformerConfig(
        num_layers=model.num_layers,
        hidden_size=model.hidden_size,
        num_attention_heads=model.num_attention_heads,
        ffn_hidden_size=model.mlp_width,
        # Allocate on the default device and leave the values to model/initialization.py.
        use_cpu_initialization=True,
        perform_initialization=False,
        # Makes Megatron sum losses and gradients instead of averaging them per rank. The training step
        # divides by the global number of micro-batches, which no layout changes.
        calculate_per_token_loss=True,
    )


def optimizer_config(optimizer: OptimizerSpec, *, distributed: bool) -> OptimizerConfig:
    return OptimizerConfig(
        lr=optimizer.lr,
        weight_decay=optimizer.weight_decay,
        adam_beta1=optimizer.betas[0],
        adam_beta2=optimizer.betas[1],
        adam_eps=optimizer.eps,
        clip_grad=optimizer.clip_grad or 0.0,
        use_distributed_optimizer=distributed,
    )


def ddp_config(*, distributed_optimizer: bool) -> DistributedDataParallelConfig:
    return DistributedDataParallelConfig(use_distributed_optimizer=distributed_optimizer)
