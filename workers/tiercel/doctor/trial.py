"""A few steps of a real job: straight through, and again with stops and resumes."""

import tempfile
import threading
import traceback
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from tiercel.control.attempt import Attempt
from tiercel.driver.driver import train
from tiercel.driver.launchers.local import LocalLauncher
from tiercel.errors import RunFailed, is_unexplained
from tiercel.resolving.validation import validate_spec
from tiercel.runs.events import Record
from tiercel.runs.folder import RunFolder
from tiercel.spec.documents import merge_overrides

_STEPS = 8

Overrides = Mapping[str, Any]  # of the spec, by dotted key


class _TracingLauncher(LocalLauncher):
    """The driver keeps only the message of an error in its own process."""

    def run(self, attempt: Attempt, all_finished: threading.Event) -> None:
        try:
            super().run(attempt, all_finished)
        except Exception as error:
            if is_unexplained(error):
                traceback.print_exc()
            raise


class Trial:
    """One small job. Its errors are the largest relative difference between two runs' losses."""

    def __init__(self, overrides: Overrides) -> None:
        self._overrides = overrides
        self._straight: list[Record] = []

    def resume_error(self, limit: float) -> float:
        """Resume in new processes, as a job does, so that nothing left in memory can stand in for the checkpoint."""
        error = _difference(self.straight(), self._curve({_STEPS // 2: {}, _STEPS: {}}, ends_in_new_processes=True))
        if error > limit and (noise := _difference(self.straight(), self._curve({_STEPS: {}}))):
            raise RunFailed(
                f"error {error:.1e}, limit {limit:.0e}; two runs that never stop also differ, by {noise:.1e}"
            )
        return error

    def layout_error(self, layout: Overrides) -> float:
        """The middle steps run in that layout, so it has to load, train and save."""
        return _difference(self.straight(), self._curve({2: {}, _STEPS - 2: layout, _STEPS: {}}))

    def distance_from(self, other: "Trial") -> float:
        if not (distance := _difference(other.straight(), self.straight())):
            raise RunFailed("the losses are identical, so this precision was not applied")
        return distance

    def straight(self) -> list[Record]:
        curve = self._straight = self._straight or self._curve({_STEPS: {}})
        if not curve[-1]["loss"] < curve[0]["loss"]:
            raise RunFailed(f"the model does not learn: losses {[record['loss'] for record in curve]}")
        return curve

    def _curve(self, stretches: dict[int, Overrides], *, ends_in_new_processes: bool = False) -> list[Record]:
        """Each stretch is a start of its own, which runs up to that step."""
        with tempfile.TemporaryDirectory(prefix="tiercel-doctor-") as scratch:
            text, run_dir = Path(scratch, "text.txt"), Path(scratch, "run")
            text.write_text("".join(f"{n} times {n} is {n * n}.\n" for n in range(500)))
            for last_step, overrides in stretches.items():
                merge_overrides(document := _document(text), {**self._overrides, **overrides})
                launcher = _TracingLauncher(inline=not (ends_in_new_processes and last_step == _STEPS))
                train(validate_spec(document), run_dir, nullcontext(launcher), stop_at=last_step)
            curve = RunFolder(run_dir).events.true_curve()
        if broken := [record["step"] for record in curve if record["skipped"] or record["loss"] is None]:
            raise RunFailed(f"the loss or its gradients are not finite in steps {broken}")
        return curve


def _document(text: Path) -> dict[str, Any]:
    return {
        "model": {"num_layers": 4, "hidden_size": 64, "num_attention_heads": 2, "window_size": 16},
        "moe": {"num_experts": 4, "layer_freq": 3, "ffn_hidden_size": 64},
        "batch": {"seq_length": 64, "micro_batch_size": 2, "rampup_batch_size": [4, 4, 12]},
        "data": {"sources": [str(text)]},
        "optimizer": {"lr": 3e-3},
        "train": {"max_steps": _STEPS, "max_restarts": 0, "compile": False},
    }


def _difference(first: list[Record], second: list[Record]) -> float:
    if [record["data_hash"] for record in first] != [record["data_hash"] for record in second]:
        raise RunFailed("the two runs saw different samples")
    return max(abs(b["loss"] / a["loss"] - 1) for a, b in zip(first, second, strict=True))
