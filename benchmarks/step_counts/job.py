"""Two steps and a validation of one rank of a job, through the real Trainer, strategy, model and optimizer."""

import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import torch
from lightning.fabric.utilities.warnings import PossibleUserWarning
from torch.utils.data import DataLoader

from benchmarks.step_counts.ledger import Entry, Ledger
from benchmarks.step_counts.watch import watching
from null_driver.lone_rank import lone_rank
from tiercel import JobSpec
from tiercel.distributed.groups import DEFAULT_TIMEOUT
from tiercel.model.griffin import Griffin
from tiercel.resolving.paths import read_document
from tiercel.training.batches import StepBatch
from tiercel.training.cuda_graphs import CudaGraphs
from tiercel.training.fast_paths import fuse_gradient_accumulation
from tiercel.training.lightning.module import GriffinModule
from tiercel.training.metrics import step_record
from tiercel.training.worker import build_lightning_trainer

EXAMPLES = Path(__file__).parents[2] / "examples"


class Run(NamedTuple):
    first_step: list[Entry]
    step: list[Entry]  # the second, which is like all later ones
    validation: list[Entry]  # of one micro-batch
    communicators: int
    builds: set[tuple[str, str]]


def job_spec(file: Path, overrides: Iterable[str] = ()) -> JobSpec:
    """As it would be on GPUs. Its data need not exist."""
    return JobSpec.parse(read_document(file, overrides)).resolve(gpus_available=True)


class _Counted(GriffinModule):
    """Records a step as a job does, and closes its page of the ledger."""

    def __init__(
        self, spec: JobSpec, ledger: Ledger, prepare: Callable[[Griffin], None], held_out: list, cuda_graphs: bool
    ) -> None:
        super().__init__(spec.model, spec.moe, spec.optimizer, spec.seed)
        self._spec, self._ledger, self._prepare, self._held_out = spec, ledger, prepare, held_out
        self._cuda_graphs = cuda_graphs
        self.pages: list[list[Entry]] = []

    def _initialize(self, griffin: Griffin) -> None:
        """Drawing billions of numbers would take minutes, and the null driver keeps none."""

    def on_train_start(self) -> None:
        fuse_gradient_accumulation(self.griffin_trainer)
        self._prepare(self.griffin)
        self._ledger.take()

    def training_step(self, batch: StepBatch) -> None:
        if self._cuda_graphs and self.global_step == 1:
            self._graphs = CudaGraphs(self.griffin_trainer)
            self._graphs.prepare(batch)
            self._ledger.take()
        step_record(
            self.global_step + 1,
            1,
            batch.step,
            self.take_step(batch, self._spec.optimizer.lr),
            self._spec.phase_schedule.phases[0],
        )
        self.pages.append(self._ledger.take())
        if self.global_step == 2:
            self.evaluate(self._held_out).finish()
            self.pages.append(self._ledger.take())


def count_steps(
    spec: JobSpec,
    *,
    rank: int = 0,
    micro_batches: int = 1,
    prepare: Callable[[Griffin], None] = lambda _: None,
    cuda_graphs: bool = False,
) -> Run:
    """Each step has `micro_batches` for each rank, whatever the spec's batch size. `prepare` gets the built model.

    With `cuda_graphs`, the second step shows only what the host launches besides them.
    """
    workers, parallel, size = spec.workers.fewest, spec.parallel, spec.batch.micro_batch_size
    one_round = size * workers // parallel.replica_size
    tokens = torch.arange(spec.batch.seq_length)
    sample = {"input_ids": tokens, "labels": tokens, "position_ids": tokens}
    batch = {"global_batch_size": one_round * micro_batches, "rampup_batch_size": None, "schedule": None}
    train = spec.train.model_copy(update={"max_steps": 2})
    spec = spec.model_copy(update={"batch": spec.batch.model_copy(update=batch), "train": train})
    with lone_rank(rank, workers), watching() as ledger, warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=PossibleUserWarning)
        warnings.filterwarnings("ignore", "The .grad attribute")  # Megatron's, which here comes from `watch`
        counted = _Counted(spec, ledger, prepare, [sample] * one_round, cuda_graphs)
        trainer = build_lightning_trainer(spec.phase_schedule.phases[0], "cuda", [0], DEFAULT_TIMEOUT)
        trainer.fit(counted, DataLoader([sample] * 2 * spec.batch.global_batch_size))
    return Run(*counted.pages, len(ledger.groups), ledger.builds)
