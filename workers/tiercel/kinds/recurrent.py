"""Describes the `recurrent` block."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from tiercel.errors import Problem, problem
from tiercel.kinds.block import FP32, BlockKind, BlockWeights, Footprint, Obstacle, check_divisor

CONVOLUTION_TAPS = 4


class Recurrent(BlockKind):
    """Griffin's recurrent block: a causal convolution and the RG-LRU."""

    module = "tiercel.model.blocks.recurrent:RecurrentBlock"
    is_recurrent = True
    supports_context_parallel = True
    exported_names: ClassVar[Mapping[str, str]] = {
        ".output.": ".linear_out.",
        ".convolution.": ".conv_1d.",
        ".recurrence_gate.": ".rg_lru.recurrent_gate_",
        ".input_gate.": ".rg_lru.input_gate_",
        ".recurrent_param": ".rg_lru.recurrent_param",
    }

    def check(self) -> Iterable[Problem]:
        yield from super().check()
        width = self.model.lru_width
        blocks = self.model.gate_blocks
        if width % blocks:
            yield problem(
                "num_gate_blocks",
                f"{blocks} (by default num_attention_heads) does not divide recurrent_width {width}; use a divisor",
            )

    def check_tensor_ranks(self, ranks: int) -> Iterable[Problem]:
        return check_divisor(ranks, "model.num_gate_blocks", self.model.gate_blocks)

    def fp8_dims(self, ranks: int) -> Iterable[tuple[str, int]]:
        yield "model.recurrent_width", self.model.lru_width // ranks

    @property
    def _gate_weights(self) -> int:
        return 2 * self.model.lru_width**2 // self.model.gate_blocks

    def weights(self) -> BlockWeights:
        hidden = self.model.hidden_size
        width = self.model.lru_width
        vectors = (4 + CONVOLUTION_TAPS) * width  # three biases (convolution, two gates), the decay and the taps
        split_biases, output_bias = (2 * width, hidden) if self.model.linear_bias else (0, 0)
        projections = 3 * hidden * width
        return BlockWeights(projections + self._gate_weights + vectors + split_biases, output_bias, projections)

    def multiplications(self, seq_length: int) -> float:
        return 3 * self.model.hidden_size * self.model.lru_width + self._gate_weights

    def activations(self, worker: Footprint) -> float:
        hidden = self.model.hidden_size
        width = self.model.lru_width / worker.tensor
        gates = worker.unfused_inputs(width, 2, self._gate_weights / worker.tensor)
        matmuls = worker.inputs(hidden, 2, 2 * hidden * width) + worker.inputs(width, 1, hidden * width) + gates
        states = FP32 if worker.on_cpus else FP32 / 32  # a GPU keeps one recurrent state in 32
        saved_tensors = 5 if worker.widens else 4  # each of [tokens, width]
        return matmuls + worker.tokens * width * (worker.bytes * saved_tensors + states)

    def export_obstacles(self) -> Iterable[Obstacle]:
        if self.model.gate_blocks != self.model.num_attention_heads:
            yield Obstacle("model.num_gate_blocks", "must equal num_attention_heads")

    def exported_mixer(self) -> dict[str, Any]:
        return {"type": "recurrent"}

    def exported_shape(self, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Give the convolution's weight the dimension that `Conv1d` has for its one input channel."""
        return (shape[0], 1, shape[1]) if name.endswith("convolution.weight") else shape
