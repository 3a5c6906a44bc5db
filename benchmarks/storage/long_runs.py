"""Commands on a run of many steps. Its first two are trained, and the second is then repeated in the log."""

import json
import os
import subprocess
import time
from pathlib import Path

from tests.stores import Minio
from tests.support import TIERCEL, copy_run, events, spec_file
from tiercel.checkpoints.format import commit, shard_file
from tiercel.runs import names
from tiercel.runs.folder import RunFolder
from tiercel.storage import Place, locate

LENGTHS, SAVE_EVERY, BATCH, KILLED_EVERY = (2, 200_000, 2_000_000), 500, 2, 20_000
KEYS = (
    "model.num_layers=12",
    "moe.num_experts=4",
    f"batch={{seq_length: 32, micro_batch_size: {BATCH}, global_batch_size: {BATCH}}}",
    "train={max_steps: 3000000, val_every: 0}",
)


def measured(*arguments: object) -> tuple[float, float]:
    """Run a command. Give its seconds, and the peak megabytes of its own process, which for `train` is the driver."""
    quiet = subprocess.DEVNULL
    started = time.perf_counter()
    command = subprocess.Popen([*TIERCEL, *map(str, arguments)], stdout=quiet, stderr=quiet)
    peak = 0
    while command.poll() is None:
        status = Path(f"/proc/{command.pid}/status").read_text()
        peak = max(peak, int((status.partition("VmHWM:")[2] or "0").split()[0]))
        time.sleep(0.02)
    if command.returncode:
        raise SystemExit(f"{command.args} failed")
    return time.perf_counter() - started, peak / 1e3


def lengthen(run: Place, steps: int) -> None:
    """Extend a run to that many steps by repeating its last, with checkpoint events and rewinds on the way."""
    folder, repeated = RunFolder(run), {kind: events(run, kind)[-1] for kind in ("routing", "metrics")}
    saved = folder.checkpoint()
    with folder.writing() as log:

        def take(step: int) -> None:
            log.append("routing", **{**repeated["routing"], "step": step})
            varied = {key: value * (1 + 1 / step) for key, value in repeated["metrics"].items() if type(value) is float}
            log.append("metrics", **{**repeated["metrics"], **varied, "step": step})

        for step in range(3, steps + 1):
            take(step)
            if step % SAVE_EVERY == 0:
                log.append("checkpoint", step=step, consumed_samples=BATCH * step)
                log.flush()
            if step % KILLED_EVERY == 0 and step < steps:
                for lost in range(step + 1, step + 100):
                    take(lost)
                log.append("rewind", step=step, from_step=lost, attempt=log.attempt + 1)
        index = saved.read_index()
        index["state"].update(global_step=steps, consumed_samples=BATCH * steps)
        target = folder.checkpoint_folder(steps)
        copies = {name: shard_file(target, log.attempt, 0, number) for number, name in enumerate(index["files"])}
        for name, copy in copies.items():
            (saved.folder / name).copy_to(copy)
            index = json.loads(json.dumps(index).replace(name, copy.name))
        commit(target, log.attempt, [index])
        log.append("checkpoint", step=steps, consumed_samples=BATCH * steps)
        # As in a run whose TensorBoard files have kept up.
        (run / names.TENSORBOARD / names.tensorboard_part(time.time(), log.flush().cursor)).write(b"")


def main(scratch: Path) -> None:
    """Print a table of each command's time and memory, by store and run length."""
    text = scratch / "text.txt"
    text.write_text("".join(f"{n} squared is {n * n}.\n" for n in range(999)))
    train = ("train", spec_file(scratch, text, *KEYS), "--no-ray", "--run-dir")
    measured(*train, scratch / "first", "--stop-at", 2)
    print("| Store | Steps | Branch | Resume, to the end of a step | `capacity` | `metrics` |")
    with Minio() as minio:
        os.environ.update(minio.env)
        bucket = locate(minio.new_bucket())
        for steps in LENGTHS:
            local = locate(scratch / str(steps))
            copy_run(scratch / "first", local)
            if steps > 2:
                lengthen(local, steps)
            for name, run in (("Folder", local), ("MinIO", copy_run(local, bucket / str(steps)).place)):
                os.sync()
                branch = measured(*train, f"{run}-branch", "--from", f"{run}@{steps}", "--stop-at", steps)
                others = measured("capacity", run), measured("metrics", run)
                figures = (branch, measured(*train, run, "--stop-at", steps + 1), *others)
                print(f"| {name} | {steps:,} |", *(f"{s:.1f} s, {mb:.0f} MB |" for s, mb in figures), flush=True)
