"""Two steps and a validation of one rank of a job, through the real Trainer, strategy, model and optimizer."""

import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.fabric.utilities.warnings import PossibleUserWarning
from torch.utils.data import DataLoader

from benchmarks.meta_device.ledger import Entry, Ledger
from benchmarks.meta_device.stand_ins import MetaAccelerator, meta_as_gpu
from tiercel import JobSpec, MegatronDataSampler, MegatronGriffinModel, MegatronMixedPrecision, MegatronStrategy
from tiercel.model.griffin import Griffin
from tiercel.resolving.paths import read_document
from tiercel.training.recording import step_record

EXAMPLES = Path(__file__).parents[2] / "examples"


class Run(NamedTuple):
    first_step: list[Entry]
    step: list[Entry]  # the second, which is like all later ones
    validation: list[Entry]  # of one micro-batch


def job_spec(file: Path, overrides: Iterable[str] = ()) -> JobSpec:
    """As it would be on GPUs. Its data need not exist."""
    return JobSpec.parse(read_document(file, overrides)).resolve(gpus_available=True)


class _Joined(LightningEnvironment):
    creates_processes_externally = True

    def world_size(self) -> int:
        return dist.get_world_size()

    def global_rank(self) -> int:
        return dist.get_rank()


class _WithoutWeights(MegatronGriffinModel):
    def _initialize(self, griffin: Griffin) -> None:
        """Drawing billions of numbers would take minutes, and `meta` keeps none."""


class _Bookkeeper(pl.Callback):
    """Records a step as a job does, and closes its page of the ledger."""

    def __init__(self, spec: JobSpec, ledger: Ledger, prepare: Callable[[Griffin], None]) -> None:
        self._spec, self._ledger, self._prepare = spec, ledger, prepare
        self.pages: list[list[Entry]] = []

    def on_train_start(self, trainer: pl.Trainer, pl_module: Any) -> None:
        self._prepare(pl_module.griffin)
        self._ledger.take()

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        step_record(trainer.global_step, 1, outputs, self._spec)
        self.pages.append(self._ledger.take())

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self.pages.append(self._ledger.take())


def run_on_meta(
    spec: JobSpec, *, rank: int = 0, micro_batches: int = 1, prepare: Callable[[Griffin], None] = lambda _: None
) -> Run:
    """Each step has `micro_batches` for each rank, whatever the spec's batch size. `prepare` gets the built model."""
    workers, parallel, size = spec.workers.fewest, spec.parallel, spec.batch.micro_batch_size
    one_round = size * workers // (parallel.tensor * parallel.pipeline)
    tokens = torch.arange(spec.batch.seq_length)
    sample = {"input_ids": tokens, "labels": tokens, "position_ids": tokens}
    sampler = MegatronDataSampler(spec.batch.seq_length, size, one_round * micro_batches)
    sampler.whole_shares = True
    strategy = MegatronStrategy(
        parallel.tensor,
        parallel.pipeline,
        expert_model_parallel_size=parallel.expert,
        sequence_parallel=parallel.sequence,
        data_sampler=sampler,
        distributed_optimizer=parallel.distributed_optimizer,
        cluster_environment=_Joined(),
    )
    strategy.runs_a_job = True
    with meta_as_gpu(rank, workers) as ledger, warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=PossibleUserWarning)
        warnings.filterwarnings("ignore", "The .grad attribute")  # Megatron's, which now comes from a stand-in
        bookkeeper = _Bookkeeper(spec, ledger, prepare)
        trainer = pl.Trainer(
            accelerator=MetaAccelerator(),
            devices=1,
            strategy=strategy,
            plugins=MegatronMixedPrecision(spec.precision.mode, **spec.precision.model_dump(exclude={"mode"})),
            callbacks=[bookkeeper],
            max_steps=2,
            val_check_interval=2,
            num_sanity_val_steps=0,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(
            _WithoutWeights(spec.model, moe=spec.moe),
            DataLoader([sample] * 2 * sampler.global_batch_size),
            DataLoader([sample] * one_round),
        )
    return Run(*bookkeeper.pages)
