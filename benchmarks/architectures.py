"""Griffin, the hybrid and a Transformer at equal compute: `python -m benchmarks.architectures FOLDER TRAIN VALIDATION`.

Each gets its best learning rate, found in factors of two on the first seed, and then two more seeds. The runs stay in
the folder, so the same command takes a stopped comparison up again.
"""

import argparse
import statistics
from contextlib import nullcontext
from functools import cache, partial
from pathlib import Path

from benchmarks.machine import heading, row
from tiercel.driver.driver import train
from tiercel.driver.launchers.local import LocalLauncher
from tiercel.resolving.validation import validate_spec
from tiercel.runs.folder import RunFolder
from tiercel.spec.costs import count_parameters, flops_per_token
from tiercel.spec.data import BYTE_VOCABULARY
from tiercel.spec.model import ModelSpec

_SHAPE = {"num_layers": 4, "hidden_size": 128, "num_attention_heads": 2, "vocab_size": BYTE_VOCABULARY}
MODELS = {
    "Griffin": {**_SHAPE, "preset": "griffin-100m", "recurrent_width": 176, "window_size": 128},
    "Hybrid": {**_SHAPE, "preset": "hybrid-100m"},
    "Transformer": {**_SHAPE, "preset": "hybrid-100m", "block_pattern": ["global_attention"]},
}
FLOPS, SEQ_LENGTH, BATCH = 8e12, 256, 16
FIRST_LR, SEEDS = 8e-3, (1, 2, 3)


def steps_of(model: dict) -> int:
    return round(FLOPS / (flops_per_token(ModelSpec.parse(model), None, SEQ_LENGTH) * SEQ_LENGTH * BATCH))


@cache
def bits_per_byte(folder: Path, text: Path, held_out: Path, name: str, lr: float, seed: int) -> float:
    steps = steps_of(MODELS[name])
    schedule = {"warmup_steps": steps // 10, "decay": "wsd", "wsd_decay_steps": steps // 2, "min_lr": 0}
    document = {
        "seed": seed,
        "model": MODELS[name],
        "batch": {"seq_length": SEQ_LENGTH, "micro_batch_size": BATCH, "global_batch_size": BATCH},
        "data": {"sources": [str(text)], "validation": [str(held_out)]},
        "optimizer": {"name": "muon", "lr": lr, **schedule},
        "train": {"max_steps": steps, "val_every": steps, "val_samples": 512, "on_divergence": "continue"},
        "workers": {"accelerator": "cpu"},
    }
    run_dir = folder / f"{name}-{lr:g}-{seed}"
    train(validate_spec(document), run_dir, nullcontext(LocalLauncher(inline=True)))
    return RunFolder(run_dir).events.true_curve()[-1]["val_bits_per_byte"] or float("inf")


def main(folder: Path, text: Path, held_out: Path) -> None:
    heading("Model", "Parameters", "Steps", "Best learning rate", "At half and at twice that", "Bits per byte, by seed")
    for name, model in MODELS.items():
        score, lr = partial(bits_per_byte, folder, text, held_out, name), FIRST_LR
        while (best := min((lr, 2 * lr, lr / 2), key=lambda each: score(each, SEEDS[0]))) != lr:
            lr = best
        found = [score(lr, seed) for seed in SEEDS]
        beside = f"{score(lr / 2, SEEDS[0]):.3f}, {score(2 * lr, SEEDS[0]):.3f}"
        result = f"**{statistics.mean(found):.3f}** ({', '.join(f'{each:.3f}' for each in found)})"
        row(name, f"{count_parameters(ModelSpec.parse(model)):,}", steps_of(model), f"{lr:g}", beside, result)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for argument in ("folder", "text", "held_out"):
        parser.add_argument(argument, type=lambda name: Path(name).absolute())
    main(**vars(parser.parse_args()))
