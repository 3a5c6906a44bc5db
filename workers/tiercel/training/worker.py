"""The function that every worker runs, whichever launcher started it."""

import gc
import logging
import socket
import sys
import time
import warnings
from contextlib import closing
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from lightning.fabric.utilities.warnings import PossibleUserWarning

from tiercel.control import channel
from tiercel.control.attempt import Attempt
from tiercel.data.corpus import Corpus
from tiercel.kernels.backends import uses_triton
from tiercel.runs.failures import WorkersLost, as_failure
from tiercel.stores.patience import outlast_outages
from tiercel.training.allocator import keep_freed_memory
from tiercel.training.assembly import build_trainer
from tiercel.training.batches import as_loader
from tiercel.training.job import Job
from tiercel.training.kernel_check import require_sound_kernels
from tiercel.training.nccl import DebugLog, Link, describe_links, fix_reduction_order

_CAUSE_FIRST_S = 3  # a worker that has lost a peer waits, so that the launcher hears of the peer first
_NCCL_LOG = DebugLog()


def join_process_group(store: dist.Store, rank: int, workers: int, device: torch.device, timeout: timedelta) -> None:
    store.set_timeout(timeout)
    if device.type != "cuda":
        dist.init_process_group("gloo", store=store, rank=rank, world_size=workers, timeout=timeout)
        return
    torch.cuda.set_device(device)
    fix_reduction_order()
    # Given `device_id`, torch would split the whole world for each of Megatron's groups, most of which are never used.
    with _NCCL_LOG.during_setup():
        dist.init_process_group("nccl", store=store, rank=rank, world_size=workers, timeout=timeout)
        dist.all_reduce(torch.zeros(1, device=device))  # which sets the first communicator up
    if workers > 1:
        links: list[Any] = [None] * workers
        dist.all_gather_object(links, Link(socket.gethostname(), _NCCL_LOG.network))
        if not rank:
            print(describe_links(links), file=sys.stderr, flush=True)


def leave_process_group() -> None:
    """Free all that an attempt held, so that the next one in this process gives what it would in a new one."""
    if dist.is_initialized():
        dist.destroy_process_group()
    if "torch._dynamo" in sys.modules:  # earlier graphs count against its limit, beyond which it runs layers uncompiled
        torch._dynamo.reset()
    if engine := sys.modules.get("tiercel.precision.engine"):
        engine.forget_layers()
    # The Trainer is a cycle that holds the device's memory and the groups' threads. FP8 weights take a second pass.
    while gc.collect():
        pass


def run_worker(attempt: Attempt, device: torch.device, link: channel.Link) -> None:
    """Train from the attempt's checkpoint until the job ends or stops. The process group must exist."""
    outlast_outages()
    try:
        _fit(attempt, device, link)
    except Exception as error:
        if isinstance(as_failure(error), WorkersLost):
            time.sleep(_CAUSE_FIRST_S)
        raise


def _fit(attempt: Attempt, device: torch.device, link: channel.Link) -> None:
    spec = attempt.phase.spec
    torch.set_num_threads(max(1, int(spec.workers.cpus)))
    if device.type == "cpu":
        keep_freed_memory()
    # Lightning's banners and tips are about a Trainer that the job's owner cannot configure.
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    logging.getLogger("lightning.fabric").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", category=PossibleUserWarning)
    if uses_triton(device):
        require_sound_kernels(device, spec)

    corpus = Corpus(attempt.spec, attempt.data, attempt.from_step + 1)
    devices = [device.index] if device.type == "cuda" else 1
    trainer = build_trainer(corpus.phase, device.type, devices, attempt.peer_timeout)
    with closing(Job(attempt, link, corpus)) as job:
        resumes = str(attempt.resumes.index_file) if attempt.resumes else None
        trainer.fit(job, as_loader(corpus.train), ckpt_path=resumes, weights_only=True)
