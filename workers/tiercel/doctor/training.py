"""A few steps of a real job: straight through, and again with a stop and a resume."""

import tempfile
from contextlib import nullcontext
from pathlib import Path

from tiercel.launch.driver import train
from tiercel.launch.local import LocalLauncher
from tiercel.runs.attempt import RunFailed
from tiercel.runs.folder import RunFolder
from tiercel.spec.job import JobSpec

_STEPS = 8


def resume_error(accelerator: str, precision: str, workers: int) -> float:
    """The largest relative difference between the two runs' losses."""
    with tempfile.TemporaryDirectory(prefix="tiercel-doctor-") as scratch:
        text, straight, resumed = (Path(scratch, name) for name in ("text.txt", "straight", "resumed"))
        text.write_text("".join(f"{n} times {n} is {n * n}.\n" for n in range(500)))
        spec = JobSpec.model_validate(
            {
                "model": {"num_layers": 3, "hidden_size": 64, "num_attention_heads": 2, "window_size": 16},
                "precision": precision,
                "batch": {"seq_length": 64, "micro_batch_size": 2, "rampup_batch_size": [4, 4, 12]},
                "data": {"sources": [text]},
                "optimizer": {"lr": 3e-3},
                "train": {"max_steps": _STEPS},
                "workers": {"count": workers, "accelerator": accelerator},
            }
        )
        for run_dir, stop_at in ((straight, None), (resumed, _STEPS // 2), (resumed, None)):
            train(spec, run_dir, nullcontext(LocalLauncher()), stop_at=stop_at)
        first, second = (RunFolder(path).events.true_curve() for path in (straight, resumed))

    if any(record["skipped"] for record in first) or not first[-1]["loss"] < first[0]["loss"]:
        raise RunFailed(f"the model does not learn: losses {[record['loss'] for record in first]}")
    if [record["data_hash"] for record in first] != [record["data_hash"] for record in second]:
        raise RunFailed("the resumed run saw other samples")
    return max(abs(b["loss"] / a["loss"] - 1) for a, b in zip(first, second, strict=True))
