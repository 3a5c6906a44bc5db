"""Checks what FP8 requires of the rest of a spec."""

from collections.abc import Iterator

from tiercel.errors import Problem, problem
from tiercel.spec.batch import BatchSpec
from tiercel.spec.layout import ParallelSpec
from tiercel.spec.model import ModelSpec
from tiercel.spec.moe import MoESpec
from tiercel.spec.precision import PrecisionSpec


def engine_alignment(precision: PrecisionSpec) -> int:
    """Give the number that each dimension of Transformer Engine's FP8 matrices must be a multiple of."""
    return 32 if precision.fp8_recipe == "mxfp8" else 16


def check_without_engine(precision: PrecisionSpec, why: str) -> Iterator[Problem]:
    """Report the keys that need Transformer Engine. `why` says why it is unavailable."""
    if precision.fp8 and precision.fp8_backend == "transformer_engine":
        yield problem(
            "precision.fp8_backend", f"needs Transformer Engine, and {why}; {precision.torch_fallback_advice}"
        )
    elif precision.fp8 and precision.fp8_backend == "auto":
        yield from (found._replace(path=("precision", *found.path)) for found in precision.check_torch_backend(why))


def check_fp8(
    precision: PrecisionSpec, model: ModelSpec, moe: MoESpec | None, parallel: ParallelSpec
) -> Iterator[Problem]:
    """Check FP8 against the model and the parallel layout."""
    if precision.fp8 and not precision.fp8_layers(model.num_layers):
        fix = "keep fewer in bf16" if model.num_layers > 1 else "remove it and its counts of layers"
        message = f"leaves none of the {model.num_layers} layers in FP8; {fix}"
        yield problem("precision.first_last_layers_bf16", message)
    if precision.fp8_param_gather and not parallel.distributed_optimizer:
        yield problem("precision.fp8_param_gather", "needs parallel.distributed_optimizer; set it to true")
    if precision.fp8_attention and not model.attends:
        for key in precision.attention_keys:
            yield problem(f"precision.{key}", "no layer of the model has attention; remove the key")
    if precision.fp8_attention and parallel.context > 1:
        yield problem("parallel.context", "Transformer Engine's FP8 attention needs a whole sample; set it to 1")
    if precision.fp8_backend == "transformer_engine":
        for name, dim in _matrix_dims(model, moe, parallel):
            if dim % engine_alignment(precision):
                yield _misaligned(precision, name, dim)


def check_fp8_batches(
    precision: PrecisionSpec, model: ModelSpec, batch: BatchSpec, parallel: ParallelSpec, *, resets: bool
) -> Iterator[Problem]:
    """Check FP8 against the micro-batch's size and the attention mask."""
    tokens = batch.micro_batch_size * batch.seq_length // parallel.context
    if precision.fp8_backend == "transformer_engine" and tokens % engine_alignment(precision):
        yield _misaligned(precision, "batch.micro_batch_size x batch.seq_length", tokens)
    if precision.fp8_attention and (resets or any(kind.hides_keys(batch.seq_length) for kind in model.kinds)):
        key = "fp8_multi_head_attention" if precision.fp8_multi_head_attention else "fp8_dot_product_attention"
        yield problem(
            f"precision.{key}",
            "Transformer Engine's FP8 attention has neither a window nor documents; it needs model.window_size "
            f"{batch.seq_length - 1} or more, data.reset_at_documents false, and neither records nor tasks",
        )


def _misaligned(precision: PrecisionSpec, name: str, dim: int) -> Problem:
    return problem(
        "precision.fp8_backend",
        f"Transformer Engine needs {name} in multiples of {engine_alignment(precision)}, and a worker has {dim}; "
        f"make a worker's share such a multiple, or {precision.torch_fallback_advice}",
    )


def _matrix_dims(model: ModelSpec, moe: MoESpec | None, parallel: ParallelSpec) -> Iterator[tuple[str, int]]:
    """Name and give the dimensions of the FP8 weights on one worker."""
    yield "model.hidden_size", model.hidden_size
    yield from dict.fromkeys(dim for kind in model.kinds for dim in kind.fp8_dims(parallel.tensor))
    if not moe or len(moe.layers(model)) < model.num_layers:
        yield "model.ffn_hidden_size", model.mlp_width // parallel.tensor
    if moe:
        _, slices = parallel.expert_sizes(moe)
        yield "moe.ffn_hidden_size", moe.expert_width(model) // slices
    if moe and moe.shared_expert_size:
        yield "moe.shared_expert_size", moe.shared_expert_size // parallel.tensor
