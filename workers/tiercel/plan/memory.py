"""The bytes of tensors that one worker holds. Tests compare each part with a real step's."""

from dataclasses import dataclass

from tiercel.spec.costs import LayerWeights, layer_weights
from tiercel.spec.job import JobSpec
from tiercel.spec.layout import stage_layers

_FP32 = 4


@dataclass(frozen=True)
class Memory:
    weights: int
    gradients: int
    optimizer: int
    activations: int  # kept for the backward pass, at their peak
    total: int


class _Stage:
    """A worker of one pipeline stage. The spec is resolved."""

    def __init__(self, spec: JobSpec, workers: int, stage: int) -> None:
        self._spec, self._model, self._moe, parallel = spec, spec.model, spec.moe, spec.parallel
        self._tensor, self._stage, self._stages = parallel.tensor, stage, parallel.pipeline
        self._layers = stage_layers(spec.model.num_layers, parallel.pipeline, stage)
        self._replicas = workers // (parallel.tensor * parallel.pipeline)
        self._is_mixed = spec.precision.mode != "32" and spec.precision.params_dtype != "float32"
        self._bytes = 2 if self._is_mixed else _FP32
        self._on_cpus = spec.workers.accelerator == "cpu"
        self._has_flash = self._is_mixed and not self._on_cpus
        # A CPU multiplies half precision as fp32, so each product keeps wide copies of its operands.
        self._widens = self._is_mixed and self._on_cpus
        self._tokens = spec.batch.micro_batch_size * spec.batch.seq_length
        self._own_share = 1 / parallel.tensor if parallel.splits_sequence else 1
        self._embedding = spec.model.vocabulary * spec.model.hidden_size / parallel.tensor

    def _parameters(self, weights: LayerWeights) -> tuple[float, float]:
        """Dense, and of experts."""
        dense = (weights.matrices + weights.others) / self._tensor + weights.whole
        return dense, weights.experts / (self._tensor * self._spec.parallel.expert)

    def memory(self) -> Memory:
        parts = [self._parameters(layer_weights(self._model, self._moe, index)) for index in self._layers]
        dense, experts = sum(part[0] for part in parts), sum(part[1] for part in parts)
        dense += self._embedding * (self._stage in (0, self._stages - 1))
        gradient_bytes = _FP32 if self._spec.precision.grad_reduce_in_fp32 else self._bytes
        owned = dense + experts
        if self._spec.parallel.distributed_optimizer:
            owned = (dense + experts * self._spec.parallel.expert) / self._replicas
        sizes = [
            int((dense + experts) * self._bytes),
            int((dense + experts) * gradient_bytes),
            int(owned * _FP32 * (2 + self._is_mixed)),  # two moments, and the master
            int(self._activations()),
        ]
        weights, gradients, optimizer, activations = sizes
        return Memory(weights, gradients, optimizer, activations, sum(sizes))

    def _activations(self) -> float:
        model, batch = self._model, self._spec.batch
        layers = [(self._mixer(index), self._mlp(index) + 2 * self._norm()) for index in self._layers]
        residual = self._tokens * model.hidden_size * self._own_share * self._bytes
        kept, redone = [sum(parts) for parts in layers], [0.0]
        if model.recompute_granularity:
            kept, redone = [residual] * len(layers), kept
        elif model.activations_checkpoint_recurrent:
            is_recurrent = [model.block_at(index) == "recurrent" for index in self._layers]
            kept = [
                rest + (residual if flag else mixer) for (mixer, rest), flag in zip(layers, is_recurrent, strict=True)
            ]
            redone = [mixer * flag for (mixer, _), flag in zip(layers, is_recurrent, strict=True)]
        rounds = -(-batch.global_batch_size // batch.micro_batch_size // self._replicas)
        in_flight = min(rounds, self._stages - self._stage)
        # The loss keeps its two gradients instead of its logits.
        head = (
            self._norm()
            + self._tokens * model.hidden_size * (_FP32 if self._widens else self._bytes)
            + self._embedding * _FP32
        )
        is_last = self._stage == self._stages - 1
        return in_flight * (sum(kept) + self._mask()) + max(*redone, head * is_last)

    def _norm(self) -> float:
        copies = 2 if self._on_cpus and not self._spec.train.compile else 1  # the other kernels are fused
        return self._tokens * self._model.hidden_size * self._own_share * _FP32 * copies

    def _inputs(self, width: float, readers: int, weights: float) -> float:
        """What the products that read one tensor keep."""
        if self._widens:
            return (self._tokens * width * readers + weights) * _FP32
        return self._tokens * width * self._bytes

    def _keys(self) -> tuple[int, int]:
        """Queries in a block of the attention band, and the keys that it holds."""
        window, time = self._model.window_size, self._spec.batch.seq_length
        block, lookback = min(max(32, 16 * (window // 64)), 256), -(-window // 16) * 16
        return (time, time) if time <= lookback + block else (block, lookback + block)

    def _mask(self) -> float:
        has_attention = any(self._model.block_at(index) == "attention" for index in self._layers)
        return (
            (has_attention and not self._has_flash)
            * self._tokens
            * self._keys()[1]
            * (_FP32 if self._widens else self._bytes)
        )

    def _mixer(self, index: int) -> float:
        model, hidden = self._model, self._model.hidden_size
        if model.block_at(index) == "recurrent":
            width = model.lru_width / self._tensor
            gates = self._inputs(width, 2, 2 * width * model.lru_width / model.gate_blocks)
            products = self._inputs(hidden, 2, 2 * hidden * width) + self._inputs(width, 1, hidden * width) + gates
            states = _FP32 if self._on_cpus else _FP32 / 32  # a GPU keeps one in 32
            return products + self._tokens * width * (self._bytes * (4 + self._widens) + states)
        width, (block, keys) = hidden / self._tensor, self._keys()
        key_width = model.head_size * max(1, model.num_query_groups // self._tensor)
        copies = 1 if self._has_flash else keys / block
        blocks = (
            self._tokens
            * (width * (2 - self._has_flash) + 2 * key_width * copies)
            * (_FP32 if self._widens else self._bytes)
        )
        return (
            blocks + self._inputs(hidden, 3, hidden * (width + 2 * key_width)) + self._inputs(width, 1, hidden * width)
        )

    def _mlp(self, index: int) -> float:
        model, moe, hidden = self._model, self._moe, self._model.hidden_size
        inputs, is_fused = 1 + model.gated_linear_unit, self._on_cpus or self._spec.train.compile
        inner_copies = inputs + (model.gated_linear_unit and not is_fused)
        if not moe or index not in moe.layers(model):
            width = model.mlp_width / self._tensor
            products = self._inputs(hidden, inputs, inputs * hidden * width) + self._inputs(width, 1, hidden * width)
            return products + self._tokens * width * self._bytes * inner_copies
        spread, slices = self._spec.parallel.expert_sizes(moe)
        width = moe.expert_width(model) / slices
        matrix = hidden * width * moe.num_experts / spread
        load = moe.router_topk * (min(moe.drop_factor, moe.drop_factor if moe.pads else 1) if moe.drop_factor else 1)
        rows = load * slices / self._tensor  # for each token of the micro-batch
        products = self._inputs(rows * hidden, inputs, inputs * matrix) + self._inputs(rows * width, 1, matrix)
        router = self._tokens * self._own_share * (hidden + 4 * moe.num_experts) * _FP32
        return router + products + self._tokens * rows * width * self._bytes * (inner_copies + (not is_fused))


def stage_memory(spec: JobSpec, workers: int, stage: int) -> Memory:
    return _Stage(spec, workers, stage).memory()


def worker_memory(spec: JobSpec, workers: int) -> Memory:
    """Of the worker that needs most. That is one near an end of the pipeline."""
    last = spec.parallel.pipeline - 1
    return max((stage_memory(spec, workers, stage) for stage in {0, min(1, last), last}), key=lambda m: m.total)
