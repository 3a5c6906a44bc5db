"""The function that every worker runs, whichever launcher started it."""

import logging
import socket
import sys
import time
import warnings
from contextlib import closing
from datetime import timedelta
from typing import Any, cast

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.fabric.utilities.warnings import PossibleUserWarning
from torch.utils.data import DataLoader

from tiercel.control import channel
from tiercel.control.attempt import Attempt
from tiercel.data.corpus import Corpus, Samples
from tiercel.data.sampler import MegatronDataSampler
from tiercel.kernels.backends import uses_triton
from tiercel.kernels.checks import require_sound_kernels
from tiercel.precision.plugin import MegatronMixedPrecision
from tiercel.runs.failures import WorkersLost, as_failure
from tiercel.stores.patience import outlast_outages
from tiercel.training.allocator import keep_freed_memory
from tiercel.training.compiling import CompileLayers
from tiercel.training.module import MegatronGriffinModel
from tiercel.training.nccl import DebugLog, Link, describe_links
from tiercel.training.profiling import StepProfiler
from tiercel.training.strategy import MegatronStrategy
from tiercel.training.supervisor import Supervisor
from tiercel.training.token_drop import MegatronTokenDropCallback

_CAUSE_FIRST_S = 3  # a worker that has lost a peer waits, so that the launcher hears of the peer first


class _JoinedGroup(LightningEnvironment):
    """Tells Lightning that the processes exist and have already met."""

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def world_size(self) -> int:
        return dist.get_world_size()

    def global_rank(self) -> int:
        return dist.get_rank()


def _loader(samples: Samples) -> DataLoader[Any]:
    return DataLoader(samples)  # type: ignore[arg-type]


def join_process_group(store: dist.Store, rank: int, workers: int, device: torch.device, timeout: timedelta) -> None:
    store.set_timeout(timeout)
    if device.type != "cuda":
        dist.init_process_group("gloo", store=store, rank=rank, world_size=workers, timeout=timeout)
        return
    torch.cuda.set_device(device)
    with (log := DebugLog()).during_setup():  # given a device, torch sets the communicator up at once
        dist.init_process_group("nccl", store=store, rank=rank, world_size=workers, timeout=timeout, device_id=device)
    if workers > 1:
        links: list[Any] = [None] * workers
        dist.all_gather_object(links, Link(socket.gethostname(), log.network))
        if not rank:
            print(describe_links(links), file=sys.stderr, flush=True)


def run_worker(attempt: Attempt, device: torch.device, link: channel.Link) -> None:
    """Train from the attempt's checkpoint until the job ends or stops. The process group must exist."""
    outlast_outages()
    try:
        with closing(Supervisor(attempt, device, link)) as supervisor:
            _fit(attempt, device, supervisor)
    except Exception as error:
        if isinstance(as_failure(error), WorkersLost):
            time.sleep(_CAUSE_FIRST_S)
        raise


def _fit(attempt: Attempt, device: torch.device, supervisor: Supervisor) -> None:
    spec = attempt.spec
    torch.set_num_threads(max(1, int(spec.workers.cpus)))
    if device.type == "cpu":
        keep_freed_memory()
    # Lightning's banners and tips are about a Trainer that the job's owner cannot configure.
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    logging.getLogger("lightning.fabric").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", category=PossibleUserWarning)
    if uses_triton(device):
        require_sound_kernels(device, getattr(torch, spec.precision.compute_dtype), spec.model.head_size)

    corpus = Corpus(spec, attempt.data)
    sampler = MegatronDataSampler(
        spec.batch.seq_length,
        spec.batch.micro_batch_size,
        spec.batch.global_batch_size,
        spec.batch.rampup_batch_size,
        "single",  # the corpus is already in the job's order, epochs and all
        schedule=spec.batch.schedule,
    )
    sampler.whole_shares = True
    callbacks: list[pl.Callback] = [StepProfiler(attempt), supervisor]
    if spec.train.compile:
        callbacks.append(CompileLayers())
    moe = spec.moe and spec.moe.model_copy(update={"capacity_factor": None, "pad_to_capacity": None})
    if spec.moe:
        callbacks.append(MegatronTokenDropCallback(spec.moe.capacity_factor, spec.moe.pads))
    trainer = pl.Trainer(
        accelerator=device.type,
        devices=[device.index] if device.type == "cuda" else 1,
        strategy=MegatronStrategy(
            spec.parallel.tensor,
            spec.parallel.pipeline,
            expert_model_parallel_size=spec.parallel.expert,
            sequence_parallel=spec.parallel.sequence,
            data_sampler=sampler,
            distributed_optimizer=spec.parallel.distributed_optimizer,
            cluster_environment=_JoinedGroup(),
            timeout=attempt.peer_timeout,
        ),
        plugins=MegatronMixedPrecision(spec.precision.mode, **spec.precision.model_dump(exclude={"mode"})),
        callbacks=callbacks,
        max_steps=spec.total_steps,
        val_check_interval=1,
        check_val_every_n_epoch=None,
        num_sanity_val_steps=0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    cast(MegatronStrategy, trainer.strategy).runs_a_job = True
    trainer.fit(
        MegatronGriffinModel(
            spec.model.model_copy(update={"init_from": attempt.initial_weights}),
            spec.optimizer,
            moe=moe,
            seed=spec.seed,
        ),
        _loader(corpus.train),
        _loader(corpus.validation),
        ckpt_path=str(attempt.resumes.index_file) if attempt.resumes else None,
        weights_only=True,
    )
