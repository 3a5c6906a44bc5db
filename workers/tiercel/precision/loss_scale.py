"""fp16's loss scale. It follows Megatron's dynamic scaler, on the host.

Megatron keeps a scaler in each of its optimizers, so the dense and the expert one can disagree about a step.
"""

from typing import Any

from tiercel.spec.precision import PrecisionSpec


class LossScale:
    """Outside fp16 it stays 1."""

    def __init__(self, spec: PrecisionSpec) -> None:
        self._spec = spec
        self._is_dynamic = spec.mode == "16-mixed" and not spec.fp16_loss_scale
        self.value = spec.fp16_initial_loss_scale if self._is_dynamic else spec.fp16_loss_scale or 1.0
        self._good_steps, self._overflows_allowed = 0, spec.fp16_hysteresis

    @property
    def can_fall(self) -> bool:
        return self._is_dynamic and self.value > self._spec.fp16_min_loss_scale

    def update(self, *, overflowed: bool) -> None:
        if not self._is_dynamic:
            return
        self._good_steps = 0 if overflowed else self._good_steps + 1
        self._overflows_allowed -= overflowed
        if overflowed and self._overflows_allowed <= 0:
            self.value = max(self.value / 2, self._spec.fp16_min_loss_scale)
        elif self._good_steps == self._spec.fp16_loss_scale_window:
            self.value, self._good_steps, self._overflows_allowed = self.value * 2, 0, self._spec.fp16_hysteresis

    def lower(self) -> None:
        """Halve the scale at once, to try a batch again. At the same scale it would overflow again."""
        self.value, self._good_steps = max(self.value / 2, self._spec.fp16_min_loss_scale), 0

    def state_dict(self) -> dict[str, Any]:
        state = {"value": self.value, "good_steps": self._good_steps, "overflows_allowed": self._overflows_allowed}
        return state if self._is_dynamic else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state and self._is_dynamic:
            self.value, self._good_steps = state["value"], state["good_steps"]
            self._overflows_allowed = state["overflows_allowed"]
