"""A few steps of a real job: straight through, and again with a stop and a resume."""

import tempfile
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from tiercel.launch.driver import train
from tiercel.launch.local import LocalLauncher
from tiercel.runs.attempt import RunFailed
from tiercel.runs.events import Record
from tiercel.runs.folder import RunFolder
from tiercel.spec.validation import validate_spec

_STEPS = 8


class Trial:
    """One precision on some workers."""

    def __init__(self, accelerator: str, workers: int, precision: dict[str, Any], *, compiled: bool = False) -> None:
        self._compiled = compiled
        self._workers, self._precision = {"count": workers, "accelerator": accelerator}, precision
        self._straight: list[Record] = []

    def resume_error(self) -> float:
        return _difference(self.straight(), self._curve(_STEPS // 2, None))

    def distance_from(self, other: "Trial") -> float:
        if not (distance := _difference(other.straight(), self.straight())):
            raise RunFailed("the losses are identical, so this precision was not applied")
        return distance

    def straight(self) -> list[Record]:
        curve = self._straight = self._straight or self._curve(None)
        if any(record["skipped"] for record in curve) or not curve[-1]["loss"] < curve[0]["loss"]:
            raise RunFailed(f"the model does not learn: losses {[record['loss'] for record in curve]}")
        return curve

    def _curve(self, *stops: int | None) -> list[Record]:
        with tempfile.TemporaryDirectory(prefix="tiercel-doctor-") as scratch:
            text, run_dir = Path(scratch, "text.txt"), Path(scratch, "run")
            text.write_text("".join(f"{n} times {n} is {n * n}.\n" for n in range(500)))
            document = {
                "model": {"num_layers": 3, "hidden_size": 64, "num_attention_heads": 2, "window_size": 16},
                "moe": {"num_experts": 4, "layer_freq": 3, "ffn_hidden_size": 64},
                "precision": self._precision,
                "batch": {"seq_length": 64, "micro_batch_size": 2, "rampup_batch_size": [4, 4, 12]},
                "data": {"sources": [text]},
                "optimizer": {"lr": 3e-3},
                "train": {"max_steps": _STEPS, "max_restarts": 0, "compile": self._compiled},
                "workers": self._workers,
            }
            for stop_at in stops:
                train(validate_spec(document), run_dir, nullcontext(LocalLauncher(inline=True)), stop_at=stop_at)
            return RunFolder(run_dir).events.true_curve()


def _difference(first: list[Record], second: list[Record]) -> float:
    """The largest relative difference between two runs' losses."""
    if [record["data_hash"] for record in first] != [record["data_hash"] for record in second]:
        raise RunFailed("the two runs saw different samples")
    return max(abs(b["loss"] / a["loss"] - 1) for a, b in zip(first, second, strict=True))
