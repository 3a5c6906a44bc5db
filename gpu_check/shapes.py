"""The shapes that are checked and timed: real ones on a GPU, and the same jobs made small for a rehearsal."""

from typing import Any

from gpu_check.wheels import ROOT
from tiercel.kernels.checks import Sizes
from tiercel.plan.memory import USABLE_SHARE, worker_memory
from tiercel.resolving.paths import read_document
from tiercel.spec.documents import merge_overrides
from tiercel.spec.job import JobSpec

Document = dict[str, Any]

_MICRO_BATCHES = 4  # in each worker's step; more would only make the profile larger
_HEAD_TOKENS = 2 * 1024 + 128  # two of the loss's chunks and a part of one; their logits take 4.5 GB in fp64
_MOST_MEMORY = 80 * 2**30  # a larger card runs the same job, so that figures compare
_SMALL = {
    "model": {"hidden_size": 64, "recurrent_width": 80, "num_attention_heads": 2, "window_size": 16},
    "model.num_layers": 3,
    "model.vocab_size": 512,
    "batch.seq_length": 64,
    "workers.cpus": 1,
}


def _changed(document: Document, *changes: Document) -> Document:
    document = dict(document)
    for change in changes:
        merge_overrides(document, change)
    return document


def _example(name: str, workers: int, *, on_gpu: bool) -> Document:
    """At a steady batch size and learning rate."""
    document = read_document(ROOT / "examples" / name)
    batch = _MICRO_BATCHES * document["batch"]["micro_batch_size"] * workers
    steady = {
        "batch": {"global_batch_size": batch, "rampup_batch_size": None},
        "optimizer": {"lr": 1e-4, "warmup_steps": 0},
        "workers": {"count": workers, "accelerator": "gpu" if on_gpu else "cpu"},
    }
    return _changed(document, steady, {} if on_gpu else _SMALL)


def resolved(document: Document) -> JobSpec:
    return JobSpec.parse(document).resolve(gpus_available=False)  # the document names its accelerator


def dense_job(*, on_gpu: bool) -> Document:
    """griffin-1.3b in bf16 on one GPU."""
    document = _example("moe-fp8.yaml", 1, on_gpu=on_gpu)
    return _changed(document, {"name": "dense", "moe": None, "precision": "bf16-mixed", "parallel.expert": 1})


def moe_job(gpus: int, memory: int) -> tuple[Document, str]:
    """The MoE example with as many of its layers as the plan fits on these GPUs, and what that leaves out."""
    written = JobSpec.parse(read_document(ROOT / "examples" / "moe-fp8.yaml"))
    workers = max(count for count in range(1, max(1, gpus) + 1) if written.parallel.expert % count == 0)
    document = _changed(_example("moe-fp8.yaml", workers, on_gpu=bool(gpus)), {"parallel.expert": workers})
    if not gpus:
        return _changed(document, {"moe.ffn_hidden_size": 96}), "It is made small for the CPU."
    period = len(written.model.block_pattern)
    for layers in range(written.model.num_layers, 0, -period):
        document = _changed(document, {"model.num_layers": layers})
        if worker_memory(resolved(document), workers).total <= USABLE_SHARE * min(memory, _MOST_MEMORY):
            break
    differences = {
        f"It has {layers} of the example's {written.model.num_layers} layers, so the head weighs more.": (
            layers < written.model.num_layers
        ),
        f"Its experts are on {workers} of the example's {written.parallel.expert} GPUs.": (
            workers < written.parallel.expert
        ),
        "With one GPU there is no all-to-all, and the optimizer is not sharded.": workers == 1,
        f"A step has {_MICRO_BATCHES} micro-batches on each GPU.": True,
    }
    return document, " ".join(sentence for sentence, applies in differences.items() if applies)


def kernel_sizes(*, on_gpu: bool) -> dict[str, Sizes]:
    """Of a micro-batch of each example, by its preset. They differ in the head size, the window and the soft cap."""
    specs = [resolved(_example(name, 8, on_gpu=on_gpu)) for name in ("moe-fp8.yaml", "recurrentgemma-2b.yaml")]
    return {spec.model.preset: _sizes_of(spec) for spec in specs}


def _sizes_of(spec: JobSpec) -> Sizes:
    model, moe, time, batch = spec.model, spec.moe, spec.batch.seq_length, spec.batch.micro_batch_size
    tokens = time * batch
    # Experts that are padded to a capacity and those that are not go through different kernels.
    uneven = (tokens // 2 + 3, 0, 1, *(tokens // 4 + extra for extra in (-9, -4, 0, 2, 7)))
    rows = (moe.capacity(tokens, moe.drop_factor),) * moe.num_experts if moe else uneven
    return Sizes(
        time=time,
        batch=batch,
        document=time / 2,
        width=model.hidden_size,
        lru_width=model.lru_width,
        mlp_width=model.mlp_width,
        heads=model.num_attention_heads,
        head_size=model.head_size,
        window=model.window_size,
        expert_width=model.mlp_width // 2,
        expert_rows=rows,
        vocabulary=model.vocabulary,
        soft_cap=model.logits_soft_cap,
        head_tokens=min(tokens, _HEAD_TOKENS),
    )
