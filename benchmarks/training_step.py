"""A training step with AdamW: Tiercel beside transformers' RecurrentGemma, in one run.

Tiercel's figure comes from the metrics of a real `tiercel train --no-ray`, so it pays for Lightning, Megatron,
the data and the event log. transformers runs a bare loop. Both run in fresh processes, in alternating rounds.
"""

import json
import multiprocessing
import os
import platform
import random
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

WIDTH, LAYERS, HEADS, VOCABULARY = 256, 6, 4, 8192
ROUNDS, WARMUP_STEPS, TIMED_STEPS = 3, 2, 5
THREADS = len(os.sched_getaffinity(0))
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Shape(NamedTuple):
    batch: int
    time: int
    window: int


SHAPES = [Shape(4, 512, 128), Shape(1, 2048, 256)]


def tiercel_rates(shape: Shape) -> list[float]:
    spec = {
        "model": {
            "num_layers": LAYERS,
            "hidden_size": WIDTH,
            "num_attention_heads": HEADS,
            "vocab_size": VOCABULARY,
            "window_size": shape.window,
        },
        "precision": 32,
        "batch": {"seq_length": shape.time, "micro_batch_size": shape.batch, "global_batch_size": shape.batch},
        "data": {"sources": ["text.txt"]},
        "train": {"max_steps": WARMUP_STEPS + TIMED_STEPS, "val_every": 0},
        "workers": {"cpus": THREADS},
    }
    tiercel = [sys.executable, "-m", "tiercel_service"]
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "text.txt").write_text(random.Random(0).randbytes(100_000).hex())
        Path(scratch, "job.json").write_text(json.dumps(spec))
        train = [*tiercel, "train", "job.json", "--run-dir", "run", "--no-ray"]
        subprocess.run(train, cwd=scratch, check=True, capture_output=True)
        curve = json.loads(subprocess.check_output([*tiercel, "metrics", "run"], cwd=scratch))
    return [record["tokens_per_second"] for record in curve[WARMUP_STEPS:]]


def transformers_rates(shape: Shape) -> list[float]:
    from transformers import RecurrentGemmaConfig, RecurrentGemmaForCausalLM

    torch.set_num_threads(THREADS)
    config = RecurrentGemmaConfig(
        num_hidden_layers=LAYERS,
        hidden_size=WIDTH,
        intermediate_size=2 * 3 * WIDTH,
        num_attention_heads=HEADS,
        num_key_value_heads=1,
        vocab_size=VOCABULARY,
        attention_window_size=shape.window + 1,
    )
    model = RecurrentGemmaForCausalLM(config).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    rates = []
    for _ in range(WARMUP_STEPS + TIMED_STEPS):
        tokens = torch.randint(VOCABULARY, (shape.batch, shape.time), device=DEVICE)
        started = time.perf_counter()
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()  # waits for a GPU
        rates.append(tokens.numel() / (time.perf_counter() - started))
    return rates[WARMUP_STEPS:]


def hardware() -> str:
    if DEVICE == "cuda":
        return torch.cuda.get_device_name()
    names = (line.partition(":")[2] for line in Path("/proc/cpuinfo").read_text().splitlines() if "model name" in line)
    return f"{next(names, platform.machine()).strip()}, {THREADS} threads"


def main() -> None:
    print(f"{hardware()}; torch {torch.__version__}; fp32; median tokens/s of {ROUNDS * TIMED_STEPS} steps\n")
    print("| Tokens | Window | transformers | Tiercel | Ratio |\n|---|---|---|---|---|")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh:
        for shape in SHAPES:
            their_rates, our_rates = [], []
            for _ in range(ROUNDS):
                their_rates += fresh.submit(transformers_rates, shape).result()
                our_rates += tiercel_rates(shape)
            theirs, ours = statistics.median(their_rates), statistics.median(our_rates)
            tokens = f"{shape.batch} x {shape.time:,}"
            print(f"| {tokens} | {shape.window} | {theirs:,.0f} | {ours:,.0f} | {ours / theirs:.2f} |", flush=True)


if __name__ == "__main__":
    main()
