"""`python -m benchmarks.plans`: the plan's time against real jobs, and its own time for the largest specs."""

import json
import tempfile
import time
from pathlib import Path
from statistics import mean, median

from fastapi.testclient import TestClient

from benchmarks.machine import hardware, heading, row
from benchmarks.timed_job import write_text
from tests.support import curve, document, spec_file, tiercel
from tiercel_service.api.app import create_app
from tiercel_service.api.context import Service
from tiercel_service.settings import Settings

ROUNDS, STEPS = 2, 10


def shape(layers: int, width: int, vocabulary: int, length: int, micro: int, size: int, *more: str) -> tuple[str, ...]:
    model = f"num_layers: {layers}, hidden_size: {width}, num_attention_heads: 4, vocab_size: {vocabulary}"
    batch = f"seq_length: {length}, micro_batch_size: {micro}, global_batch_size: {size}"
    train = f"train={{max_steps: {STEPS}, val_every: 0}}"
    return f"model={{{model}, window_size: 128}}", f"batch={{{batch}}}", train, *more


MEASURED = shape(3, 192, 257, 256, 2, 4)
OTHERS = {
    "Deeper, wider and with a vocabulary of 8,192": shape(6, 256, 8192, 256, 2, 4),
    "Narrow, with samples of 2,048": shape(3, 128, 257, 2048, 1, 2),
    "With 8 experts": shape(3, 192, 257, 256, 4, 8, "moe={num_experts: 8, ffn_hidden_size: 256}"),
}
_RAMP = "batch={seq_length: 4096, micro_batch_size: 1, global_batch_size: 10000, rampup_batch_size: [1, 1, 1e9]}"
_DEEP = ("model={num_layers: 4096, hidden_size: 4096, num_attention_heads: 32}", "train.max_steps=1e6", "workers={}")
_PHASES = [{"until_step": 100 * n, "batch": {"seq_length": 64 * n}} for n in range(1, 100)]
LARGEST = {
    "4,096 layers of width 4,096": _DEEP,
    "With 4,096 experts": (*_DEEP, "moe.num_experts=4096"),
    "With 10,000 batch sizes": (*_DEEP, _RAMP),
    "With 100 phases": (*_DEEP, f"phases={json.dumps([*_PHASES, {}])}"),
    "With 1,000 sources": (*_DEEP, f"data.sources={json.dumps([f'{n}.txt' for n in range(1000)])}"),
    "In 4,096 stages": (*_DEEP, "parallel.pipeline=4096", "workers.count=4096"),
}


def accuracy(scratch: Path) -> None:
    """Each shape follows a measured job of its own, as the machine's speed drifts."""
    text, ratios = write_text(scratch), {name: [] for name in OTHERS}
    for number, (name, keys) in enumerate([*OTHERS.items()] * ROUNDS):
        for run, own in (("measured", MEASURED), ("other", keys)):
            spec = spec_file(scratch, text, *own)
            tiercel("train", spec, "--no-ray", "--run-dir", scratch / f"{run}-{number}", check=True)
        plan = json.loads(tiercel("plan", spec, "--measured", scratch / f"measured-{number}", "--json").stdout)
        records = curve(scratch / f"other-{number}")
        ratios[name].append(
            plan["forecast"]["estimate"] / STEPS / ((records[-1]["time"] - records[1]["time"]) / (STEPS - 2))
        )
    heading("Shape", "The plan's time over the real one", "In each round")
    for name, found in ratios.items():
        row(name, f"{mean(found):.2f}", ", ".join(f"{ratio:.2f}" for ratio in found))


def latency(scratch: Path) -> None:
    for number in range(1000):
        (scratch / f"{number}.txt").write_text("Some text.\n" * 100)
    service = Service.open(Settings(home=scratch, data_roots=str(scratch)))
    heading("Spec", "`POST /plans`", "With `gpu=h100&gpus=4096`")
    with TestClient(create_app(service), headers={"Authorization": f"Bearer {service.token}"}) as api:

        def seconds(keys: tuple[str, ...], query: str, width: int) -> float:
            """Each has another width, so that no cache helps."""
            body, began = document("0.txt", *keys, f"model.ffn_hidden_size={width}"), time.perf_counter()
            api.post(f"/plans?{query}", json=body).raise_for_status()
            return time.perf_counter() - began

        for name, keys in LARGEST.items():
            queries = ("gpu_memory_gib=80", "gpu=h100&gpus=4096")
            times = (
                median(seconds(keys, query, 8192 + 64 * n + 1024 * len(query)) for n in range(3)) for query in queries
            )
            row(name, *(f"{each:.2f} s" for each in times))


if __name__ == "__main__":
    import sys

    print(hardware())
    for part in (part for part in (accuracy, latency) if part.__name__ in sys.argv[1:] or not sys.argv[1:]):
        with tempfile.TemporaryDirectory() as folder:
            part(Path(folder))
