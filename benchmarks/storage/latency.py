"""What a distant bucket adds to a step: its checkpoints, its events and the reading of its samples together."""

import os
import statistics
from pathlib import Path

import numpy as np

from tests.stores import BadLink, Minio
from tests.support import curve, spec_file, tiercel
from tiercel.data.token_files import TokenWriter, type_for
from tiercel.stores import locate

DELAY_S, ROUNDS, STEPS, WARM_UP, SAVE_EVERY = 0.05, 5, 121, 21, 50
TOKENS, MEAN_DOCUMENT, VOCABULARY = 10**9, 500, 8192
KEYS = (
    f"model={{num_layers: 6, hidden_size: 192, num_attention_heads: 4, window_size: 64, vocab_size: {VOCABULARY}}}",
    "batch={seq_length: 96, micro_batch_size: 8, global_batch_size: 8}",
    f"train={{max_steps: {STEPS}, val_every: 0}}",
)


def write_source(prefix: Path) -> None:
    chance, size = np.random.default_rng(0), 10**7
    with TokenWriter(prefix.with_suffix(".idx"), type_for(VOCABULARY)) as writer:
        for _ in range(TOKENS // size):
            ends = np.unique([*chance.integers(1, size, size // MEAN_DOCUMENT), size])
            writer.write(chance.integers(VOCABULARY, size=size, dtype=np.uint16), ends)
        writer.finish()


def mean_step_s(scratch: Path, run_dir: object, source: object, *keys: str, env: dict | None = None) -> float:
    """By the clock, so with the pauses for saving."""
    run = tiercel("train", spec_file(scratch, source, *KEYS, *keys), "--no-ray", "--run-dir", run_dir, env=env)
    if run.returncode:
        raise SystemExit(run.stderr)
    records = curve(run_dir)
    return (records[-1]["time"] - records[WARM_UP - 1]["time"]) / (STEPS - WARM_UP)


def main(scratch: Path) -> None:
    write_source(scratch / "tokens")
    with Minio() as minio, BadLink(minio, DELAY_S) as link:
        os.environ.update(minio.env)
        bucket, near, far = locate(minio.new_bucket()), [], []
        for name in ("tokens.bin", "tokens.idx"):
            locate(scratch / name).copy_to(bucket / name)
        os.sync()
        for number in range(ROUNDS):
            near.append(mean_step_s(scratch, scratch / str(number), scratch / "tokens"))
            saving = f"train.checkpoint_every={SAVE_EVERY}"
            far.append(mean_step_s(scratch, bucket / str(number), bucket / "tokens", saving, env=link.env))
            print(f"  {near[-1] * 1e3:.1f} ms, and {far[-1] * 1e3:.1f} ms with the bucket", flush=True)
    added = statistics.median(theirs / ours - 1 for ours, theirs in zip(near, far, strict=True))
    print(f"a step of {statistics.median(near) * 1e3:.0f} ms in a folder with no saves: {added:+.1%} in the bucket")
