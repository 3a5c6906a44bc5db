"""A step's passes, by the schedule of megatron-core's that suits the pipeline."""

from collections.abc import Callable, Iterator
from copy import copy
from typing import Any

from megatron.core.distributed import finalize_model_grads
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor, nn

from tiercel.spec.stages import PipelineStages

# Is given a micro-batch's number and which of the stage's runs it is for. Gives the output, and what makes its loss.
Forward = Callable[[int, int], tuple[Tensor, Callable[[Tensor], Any]]]


class _Run(nn.Module):
    """What the schedules take for a model: one of a stage's runs of layers. They all share one DDP."""

    def __init__(self, griffin: Any, config: Any, number: int) -> None:
        super().__init__()
        self.config, self.number = config, number
        self.model_type, self.set_input_tensor = griffin.model_type, griffin.set_input_tensor


def run_schedule(
    ddp: Any,
    griffin: Any,
    stages: PipelineStages,
    forward: Forward,
    micro_batches: int,
    shape: tuple[int, int],
    *,
    backward: bool,
) -> None:
    """`shape` is a whole micro-batch's: [samples, time]."""

    def reduce_gradients(_runs: list[nn.Module], _tokens: Tensor, **options: Any) -> None:
        finalize_model_grads([ddp], None, **options)  # given no token count, it leaves the sums unscaled

    def forward_step(numbers: Iterator[int], run: _Run) -> tuple[Tensor, Callable[[Tensor], Any]]:
        return forward(next(numbers), run.number)

    config, is_interleaved = copy(griffin.config), stages.interleave > 1
    config.enable_autocast = False  # Megatron's knows only CUDA
    config.no_sync_func, config.finalize_model_grads_func = ddp.no_sync, reduce_gradients
    if is_interleaved:
        config.virtual_pipeline_model_parallel_size = stages.interleave
        config.microbatch_group_size_per_vp_stage = stages.turn(micro_batches)
        config.overlap_p2p_comm, config.batch_p2p_comm = True, False  # a batch would mix up two stages' directions
    runs = [_Run(griffin, config, number) for number in range(stages.interleave)]
    get_forward_backward_func(stages.stages, stages.interleave if is_interleaved else None)(
        forward_step_func=forward_step,
        data_iterator=[iter(range(micro_batches)) for _ in runs],
        model=runs,
        num_microbatches=micro_batches,
        seq_length=shape[1],
        micro_batch_size=shape[0],
        forward_only=not backward,
    )
