"""The bytes of tensors that one worker holds. Tests compare each part with a real step's."""

from dataclasses import dataclass

from tiercel.kinds.block import FP32, Footprint
from tiercel.kinds.optimizer import StateSize
from tiercel.spec.costs import count_types, layer_weights
from tiercel.spec.job import JobSpec
from tiercel.spec.stages import PipelineStages

USABLE_SHARE = 0.85  # of a worker's memory; the rest goes to temporaries, fragmentation and the runtime
_BUCKET_WEIGHTS = 40_000_000  # Megatron's default


@dataclass(frozen=True)
class Memory:
    weights: int
    gradients: int
    optimizer: int
    activations: int  # kept for the backward pass, at their peak
    total: int
    save_buffer: int  # in host memory, and no part of the total: the copy of its part of a checkpoint


class _Stage:
    """A worker of one pipeline stage. The spec is resolved."""

    def __init__(self, spec: JobSpec, workers: int, stages: PipelineStages, stage: int) -> None:
        self._spec, self._model, self._moe, parallel = spec, spec.model, spec.moe, spec.parallel
        self._tensor, self._stage, self._stages = parallel.tensor, stage, parallel.pipeline
        self._runs, batch = stages.of(stage), spec.batch
        rounds = -(-batch.global_batch_size // batch.micro_batch_size // max(1, workers // parallel.replica_size))
        self._in_flight = stages.in_flight(stage, rounds)
        self._replicas = workers // (parallel.tensor * parallel.pipeline)
        self._is_mixed = spec.precision.mode != "32" and spec.precision.params_dtype != "float32"
        self._bytes = 2 if self._is_mixed else FP32
        self._on_cpus = spec.workers.accelerator == "cpu"
        self._tokens = batch.micro_batch_size * batch.seq_length // parallel.context
        accumulates = spec.precision.grad_reduce_in_fp32
        self._worker = Footprint(
            self._tokens, batch.seq_length, parallel.tensor, self._bytes, self._on_cpus, parallel.context, accumulates
        )
        self._own_share = 1 / parallel.tensor if parallel.splits_sequence else 1
        self._embedding = spec.model.vocabulary * spec.model.hidden_size / parallel.tensor

    def memory(self) -> Memory:
        layers, expert_ranks = layer_weights(self._model, self._moe, self._runs), self._spec.parallel.expert
        embedding = self._embedding * (self._stage in (0, self._stages - 1))
        dense, experts = layers.split / self._tensor + layers.whole + embedding, layers.experts / self._tensor
        held = masters = dense + experts / expert_ranks
        if self._spec.parallel.distributed_optimizer:
            masters = (dense + experts) / self._replicas
        whole = layers.split + layers.whole + layers.experts + embedding * self._tensor
        sizes = [
            int(
                held * self._bytes
                + self._fp8_copies(layers.projections * (held - embedding) / max(1, whole - embedding * self._tensor))
            ),
            int(held * (FP32 if self._spec.precision.grad_reduce_in_fp32 else self._bytes)),
            int(masters * FP32 * self._is_mixed + self._state(masters, whole, layers.projections)),
            int(self._activations()),
        ]
        weights, gradients, optimizer, activations = sizes
        state = self._spec.optimizer.kind.state_size(whole, layers.projections)
        saved = masters * (FP32 + state.elementwise / whole) + state.owned * self._owned_share(whole, state)
        return Memory(weights, gradients, optimizer, activations, sum(sizes), int(saved))

    def _fp8_copies(self, projections: float) -> float:
        """A GPU keeps each matrix and its transpose through a step."""
        precision = self._spec.precision
        return 2 * projections * bool(precision.fp8 and not (self._on_cpus or precision.fp8_param_gather))

    def _state(self, masters: float, whole: float, projections: float) -> float:
        """The optimizer's. The stage has `whole` weights, and this rank so many of their masters."""
        state, ranks = self._spec.optimizer.kind.state_size(whole, projections), self._replicas * self._tensor
        copies = FP32 * state.owned_weights * (ranks > 1) * self._share_gathered(whole)
        return state.elementwise * masters / whole + (state.owned + copies) * self._owned_share(whole, state)

    def _owned_share(self, whole: float, state: StateSize) -> float:
        """Give this rank's share of the state that the optimizer keeps by whole matrices."""
        share = 1 / (self._replicas * self._tensor)
        if state.owned_weights == whole and self._stage == 0:  # the embedding is not divided either
            return max(share, self._embedding * self._tensor / whole)
        return share

    def _share_gathered(self, whole: float) -> float:
        """Of the owned weights. An owner needs no copy of a matrix that lies within its own slice of a bucket."""
        if self._tensor > 1 or not self._spec.parallel.distributed_optimizer:
            return 1.0
        matrix = self._model.hidden_size * self._model.mlp_width
        return min(1.0, matrix * self._replicas / min(whole, _BUCKET_WEIGHTS))

    def _activations(self) -> float:
        model = self._model
        counts = count_types(model, self._moe, self._runs)
        kinds = {kind.name: kind for kind in model.kinds if any(kind.name == name for name, _ in counts)}
        residual = self._tokens * model.hidden_size * self._own_share * self._bytes
        kept, redone = [], [0.0]
        for (name, has_experts), count in counts.items():
            mixer, rest = kinds[name].activations(self._worker), self._mlp(has_experts) + 2 * self._norm()
            if model.recompute_granularity:
                redone, mixer, rest = [*redone, mixer + rest], residual, 0
            elif model.activations_checkpoint_recurrent and kinds[name].is_recurrent:
                redone, mixer = [*redone, mixer], residual
            kept.append(count * (mixer + rest))
        kept += [kind.shared_activations(self._worker) for kind in kinds.values()]
        # The loss keeps its gradients instead of its logits, unless it adds the embedding's to the step's at once.
        head = self._norm() + self._tokens * model.hidden_size * self._worker.operand_bytes
        head += self._embedding * (self._bytes if self._worker.accumulates else FP32)
        is_last = self._stage == self._stages - 1
        return self._in_flight * sum(kept) + max(*redone, head * is_last)

    def _norm(self) -> float:
        copies = 2 if self._on_cpus and not self._spec.train.compile else 1  # the other kernels are fused
        return self._tokens * self._model.hidden_size * self._own_share * FP32 * copies

    def _geglu(self, rows: float, width: float, matrices: float, extra_copies: int = 0) -> float:
        """An MLP that takes so many rows for each token, and has so many of each matrix."""
        hidden, gated, inputs = self._model.hidden_size, self._model.gated_linear_unit, self._worker.inputs
        matrix = hidden * width * matrices
        products = inputs(rows * hidden, 1 + gated, (1 + gated) * matrix) + inputs(rows * width, 1, matrix)
        copies = 1 + gated + (0 if self._on_cpus or self._spec.train.compile else gated + extra_copies)  # unfused
        return products + self._tokens * rows * width * self._bytes * copies

    def _mlp(self, has_experts: bool) -> float:
        model, moe = self._model, self._moe
        if not (moe and has_experts):
            return self._geglu(1, model.mlp_width / self._tensor, 1)
        spread, slices = self._spec.parallel.expert_sizes(moe)
        load = moe.router_topk * (min(moe.drop_factor, moe.drop_factor if moe.pads else 1) if moe.drop_factor else 1)
        experts = self._geglu(
            load * slices / self._tensor, moe.expert_width(model) / slices, moe.num_experts / spread, 1
        )
        shared = self._geglu(1, moe.shared_expert_size / self._tensor, 1) if moe.shared_expert_size else 0
        return experts + shared + self._tokens * self._own_share * (model.hidden_size + 4 * moe.num_experts) * FP32


def stage_memory(spec: JobSpec, workers: int, stage: int) -> Memory:
    return _Stage(spec, workers, spec.pipeline_stages(workers), stage).memory()


def worker_memory(spec: JobSpec, workers: int) -> Memory:
    """Of the worker that needs most. That is one near an end of the pipeline, or the one with the most layers."""
    found, last = [], spec.parallel.pipeline - 1
    for phase in spec.phase_schedule.phases:
        stages = phase.spec.pipeline_stages(workers)
        fullest = max(range(last + 1), key=lambda stage: sum(map(len, stages.of(stage))))
        found += [_Stage(phase.spec, workers, stages, stage).memory() for stage in {0, min(1, last), fullest, last}]
    return max(found, key=lambda memory: memory.total)
