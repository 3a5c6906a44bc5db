"""`python -m benchmarks.methods TEXT [PART...]`: the figures of docs/optimizers.md and docs/moe.md, from real jobs.

TEXT is tiny Shakespeare, read as bytes.
"""

import sys
import tempfile
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from statistics import mean, median
from unittest import mock

from benchmarks.machine import THREADS, hardware, heading, row
from benchmarks.training_step import ROUNDS, SHORT, spec_for
from tiercel.driver.driver import train
from tiercel.driver.launchers.local import LocalLauncher
from tiercel.optimizers import muon
from tiercel.resolving.validation import validate_spec
from tiercel.runs.folder import RunFolder
from tiercel.spec.documents import apply_override

SEEDS, STEPS, RATES = (1, 2, 3), {"muon": 240, "adamw": 336}, (4e-3, 8e-3, 1.6e-2, 3.2e-2)


def small_model(text: str) -> dict:
    return {
        "model": {"num_layers": 4, "hidden_size": 128, "num_attention_heads": 4, "window_size": 64},
        "precision": 32,
        "batch": {"seq_length": 64, "micro_batch_size": 32, "global_batch_size": 32},
        "data": {"sources": [text], "validation_fraction": 0.05},
        "optimizer": {"decay": "linear", "min_lr": 0, "warmup_steps": 20},
        "train": {"val_every": 48, "val_samples": None, "compile": False},
        "workers": {"cpus": 1},
    }


def run(document: dict, *keys: str) -> list[dict]:
    for key in keys:
        apply_override(document, key)
    with tempfile.TemporaryDirectory() as run_dir:
        train(validate_spec(document), Path(run_dir), nullcontext(LocalLauncher(inline=True)))
        return RunFolder(Path(run_dir)).events.true_curve()


@cache
def curves(text: str, name: str, lr: float, roles: frozenset = frozenset(muon.ROLES)) -> dict[int, list[float]]:
    """By step, each seed's validation loss."""
    keys = (f"optimizer.name={name}", f"optimizer.lr={lr}", f"train.max_steps={STEPS[name]}")
    with mock.patch.object(muon, "ROLES", roles):
        runs = [run(small_model(text), *keys, f"seed={seed}") for seed in SEEDS]
    return {r["step"]: [each[r["step"] - 1]["val_loss"] for each in runs] for r in runs[0] if "val_loss" in r}


def spread(losses: list[float]) -> str:
    return f"{mean(losses):.3f} ({min(losses):.3f} to {max(losses):.3f})"


def optimizers(text: str) -> None:
    heading("Rate", *(f"{name}, {steps} steps" for name, steps in STEPS.items()))
    for lr in RATES:
        row(lr, *(spread(curves(text, name, lr)[steps]) for name, steps in STEPS.items()))
    best = {name: min(RATES, key=lambda lr: mean(curves(text, name, lr)[steps])) for name, steps in STEPS.items()}
    heading("Step", *curves(text, "adamw", best["adamw"]))
    for name, lr in best.items():
        row(f"{name} at {lr}", *(f"{mean(losses):.3f}" for losses in curves(text, name, lr).values()))
    heading("The RG-LRU's gates on", "Loss")
    for name, roles in (("AdamW", {"projection"}), ("Muon", {"projection", "gate"})):
        row(name, spread(curves(text, "muon", best["muon"], frozenset(roles))[STEPS["muon"]]))


def cost(text: str) -> None:
    """In alternating rounds."""
    keys = (f"data.sources=[{text}]", f"workers.cpus={THREADS}", "train={max_steps: 12, val_every: 0, compile: false}")
    heading("Model, at 2,048 tokens", "AdamW", "Muon", "More")
    for title, document in (("Width 128", lambda: small_model(text)), ("Width 256", lambda: spec_for(SHORT))):
        rates: dict[str, list[float]] = {"adamw": [], "muon": []}
        for name in [*rates] * 2 * ROUNDS:
            rates[name] += [r["tokens_per_second"] for r in run(document(), f"optimizer.name={name}", *keys)[2:]]
        adamw_s, muon_s = (2048 / median(each) for each in rates.values())
        row(title, f"{adamw_s * 1e3:.0f} ms", f"{muon_s * 1e3:.0f} ms", f"{muon_s / adamw_s - 1:.0%}")


def balance(text: str) -> None:
    """The fullest expert's load over the mean on the validation text, in the worst layer."""
    keys = ("optimizer.lr=4e-3", "train.max_steps=500", "train.val_every=100")
    heading("`load_balancing`", *(f"Step {step}" for step in range(100, 501, 100)), "Loss")
    for method in ("none", "aux_loss", "bias"):
        experts = f"moe={{num_experts: 8, ffn_hidden_size: 128, load_balancing: {method}}}"
        records = [record for record in run(small_model(text), experts, *keys) if "val_loss" in record]
        loads = (f"{8 * max(map(max, record['moe_expert_load'])):.2f}" for record in records)
        row(f"`{method}`", *loads, f"{records[-1]['val_loss']:.3f}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (optimizers, cost, balance)}
    if len(sys.argv) < 2 or set(sys.argv[2:]) - set(parts):
        raise SystemExit(f"name a text file, and then any of {', '.join(parts)}")
    print(hardware())
    for part in sys.argv[2:] or parts:
        parts[part](str(Path(sys.argv[1]).resolve()))
