"""What the service, Ray, Lightning and the event log add to each step."""

import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import torch
import torch.distributed as dist

from benchmarks.machine import DEVICE, heading, in_fresh_process, row, seconds
from benchmarks.timed_job import write_text
from benchmarks.training_step import ROUNDS, Shape, spec_for
from tiercel import JobSpec, MegatronMixedPrecision
from tiercel.data.steps import Step
from tiercel.distributed.groups import DEFAULT_TIMEOUT, create_groups
from tiercel.distributed.megatron_configs import model_config
from tiercel.model.griffin import Griffin
from tiercel.model.initialization import initialize
from tiercel.model.layers import Blueprint
from tiercel.training.batches import StepBatch
from tiercel.training.fast_paths import fuse_gradient_accumulation
from tiercel.training.trainer import GriffinTrainer
from tiercel.training.worker import join_process_group, keep_freed_memory
from tiercel_service import Client
from tiercel_service.cli.demo import throwaway_service

TIERCEL = [sys.executable, "-m", "tiercel_service"]
USUAL = spec_for(Shape(1, 256, 128), "workers.cpus=1", "train.max_steps=40")
# So little work that the difference stands out from a shared machine's noise.
LEAST = spec_for(
    Shape(1, 8, 8),
    "workers.cpus=1",
    "train.max_steps=600",
    "model={num_layers: 1, hidden_size: 8, num_attention_heads: 1, vocab_size: 257}",
)


def _bare_step(document: dict) -> float:
    """The same model, passes and optimizer in a plain loop."""
    spec, precision = JobSpec.parse(document), MegatronMixedPrecision(32)
    torch.set_num_threads(1)
    keep_freed_memory()
    join_process_group(dist.HashStore(), 0, 1, DEVICE, DEFAULT_TIMEOUT)
    config = precision.convert_config(model_config(spec.model, None, spec.parallel))
    with DEVICE:
        griffin = Griffin(Blueprint(spec.model, None, config, create_groups(DEVICE, spec.parallel, None)))
    initialize(griffin, spec.seed)
    trainer = GriffinTrainer(griffin, precision, spec.parallel, spec.seed, overlap_param_gather=False)
    fuse_gradient_accumulation(trainer)
    trainer.build_optimizer(spec.optimizer)

    def step() -> None:
        tokens = torch.randint(256, (1, spec.batch.seq_length), device=DEVICE)
        batch = StepBatch(Step(0, 1, 1), [{"input_ids": tokens, "labels": tokens}], 1, tokens.shape[1], list)
        trainer.train_step(batch, spec.optimizer.lr)

    return seconds(step, spec.total_steps)


def _served(client: Client, document: dict) -> float:
    """Give the seconds between steps, with a subscriber listening."""
    job = client.submit(document)
    times = [event.data["time"] for event in client.events(job["id"]) if event.kind == "metrics"]
    return np.median(np.diff(times))


def main() -> None:
    heading("A step on one core", "In a bare loop", "Through the service", "Added")
    with tempfile.TemporaryDirectory() as scratch:
        (data := Path(scratch, "data")).mkdir()
        write_text(data)
        with throwaway_service(Path(scratch), "benchmark") as url, Client(url, "benchmark") as client:
            while client.cluster()["reason"]:  # Ray is starting
                time.sleep(0.5)
            for name, document in (("Of about 200 ms", USUAL), ("With almost no work", LEAST)):
                runs = [(in_fresh_process(_bare_step, document), _served(client, document)) for _ in range(ROUNDS)]
                bare, served = (1e3 * median(column) for column in zip(*runs, strict=True))
                row(name, f"{bare:.1f} ms", f"{served:.1f} ms", f"{served - bare:.1f} ms")
            heading("Start", "Seconds")
            env = {"TIERCEL_URL": url, "TIERCEL_TOKEN": "benchmark"}
            for command in ("--help", "jobs"):
                run = partial(subprocess.run, [*TIERCEL, command], env=env, check=True, capture_output=True)
                row(f"`tiercel {command}`", f"{seconds(run):.2f}")
