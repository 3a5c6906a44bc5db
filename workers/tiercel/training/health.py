"""What a job remembers of its recent steps."""

from typing import Any

import lightning.pytorch as pl

from tiercel.optimizers.sharded import Update
from tiercel.training.spikes import SpikeDetector


class Health(pl.Callback):
    """A callback only so that checkpoints carry it."""

    state_key = "Supervisor"  # its name in every checkpoint

    def __init__(self) -> None:
        self.spikes, self.skipped_in_a_row = SpikeDetector(), 0

    def count(self, update: Update) -> None:
        self.skipped_in_a_row = self.skipped_in_a_row + 1 if update.skipped and not update.scale_could_fall else 0

    def state_dict(self) -> dict[str, Any]:
        return {"skipped_in_a_row": self.skipped_in_a_row, "spikes": self.spikes.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.skipped_in_a_row = state_dict["skipped_in_a_row"]
        self.spikes.load_state_dict(state_dict["spikes"])
