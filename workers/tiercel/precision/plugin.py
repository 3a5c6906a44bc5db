"""`MegatronMixedPrecision`: the Trainer's precision plugin."""

from collections.abc import Iterator
from contextlib import contextmanager

from lightning.pytorch.plugins import Precision

from tiercel.precision.policy import PrecisionPolicy


class MegatronMixedPrecision(PrecisionPolicy, Precision):
    """Half-precision and FP8 compute against fp32 master weights, under `MegatronStrategy`.

    `precision` is the spec's `precision.mode`. The keyword arguments are that section's other keys.
    """

    @contextmanager
    def train_step_context(self) -> Iterator[None]:
        """Do nothing, as a step includes the backward pass and the update. Forward passes enter `forward_context`."""
        yield
