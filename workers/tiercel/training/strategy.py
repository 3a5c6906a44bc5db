"""Lightning's loop over megatron-core's process groups, DDP and sharded checkpoints."""

from collections.abc import Mapping
from copy import copy
from datetime import timedelta
from typing import TYPE_CHECKING, Any, cast

import lightning.pytorch as pl
import torch
from lightning.fabric.plugins import ClusterEnvironment
from lightning.fabric.utilities.distributed import _init_dist_connection
from lightning.fabric.utilities.seed import reset_seed
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from torch.utils.data import DataLoader

from tiercel.checkpoints.reading import damage_shared, open_checkpoint
from tiercel.checkpoints.shards import Shard
from tiercel.checkpoints.writing import write_together
from tiercel.data.sampler import MegatronDataSampler, RankBatchSampler
from tiercel.data.steps import Step
from tiercel.megatron.groups import Groups, create_groups
from tiercel.optimizers.sharded import ShardedOptimizer
from tiercel.precision.plugin import MegatronMixedPrecision
from tiercel.runs.checkpoints import Checkpoint
from tiercel.spec.layout import ParallelSpec
from tiercel.spec.model import ModelSpec
from tiercel.spec.moe import MoESpec
from tiercel.spec.optimizer import Pace
from tiercel.spec.stages import PipelineStages
from tiercel.stores import locate
from tiercel.training.batches import StepLoader
from tiercel.training.nccl import fix_reduction_order
from tiercel.training.replica import Replica
from tiercel.training.saving import BackgroundSaver

if TYPE_CHECKING:
    from tiercel.training.module import GriffinModule


class ShardedStrategy(DDPStrategy):
    """Runs a `GriffinModule`. `gathers_late` is `Replica`'s."""

    strategy_name = "megatron"

    def __init__(
        self,
        parallel: ParallelSpec,
        data_sampler: MegatronDataSampler,
        cluster_environment: ClusterEnvironment | None,
        timeout: timedelta,
        *,
        gathers_late: bool,
    ) -> None:
        super().__init__(cluster_environment=cluster_environment, timeout=timeout)
        self.parallel, self.data_sampler = parallel, data_sampler
        self._group_timeout, self._gathers_late = timeout, gathers_late
        self._groups: Groups | None = None
        self._replica: Replica | None = None

    @property
    def groups(self) -> Groups:
        if self._groups is None:
            raise RuntimeError("the process groups exist once the Trainer has started")
        return self._groups

    @property
    def replica(self) -> Replica:
        if self._replica is None:
            raise RuntimeError("the model is built once the Trainer has started")
        return self._replica

    @property
    def mixed_precision(self) -> MegatronMixedPrecision:
        return cast(MegatronMixedPrecision, self.precision_plugin)

    @property
    def root_device(self) -> torch.device:
        # A launcher that has chosen this process's device passes only that one.
        devices = self.parallel_devices or []
        return devices[self.local_rank if len(devices) > 1 else 0]

    @property
    def distributed_sampler_kwargs(self) -> None:  # type: ignore[override]
        return None

    @property
    def pace(self) -> Pace:
        sampler, length = self.data_sampler, self._sample_length
        return Pace(lambda steps: sampler.samples_after(steps) * length, sampler.global_batch_size * length)

    def stages(self, model: ModelSpec, moe: MoESpec | None) -> PipelineStages:
        sampler, on_gpus = self.data_sampler, self.root_device.type != "cpu"
        rounds = Step(0, sampler.global_batch_size, sampler.micro_batch_size).rounds(self.groups.data.size())
        return self.parallel.stages(model, moe, self._sample_length, rounds, on_gpus=on_gpus)

    @property
    def _module(self) -> "GriffinModule":
        return cast("GriffinModule", self.lightning_module)

    @property
    def _optimizer(self) -> ShardedOptimizer:
        return cast(ShardedOptimizer, self.optimizers[0])

    @property
    def _trainer(self) -> pl.Trainer:
        return self._module.trainer

    @property
    def _sample_length(self) -> int:
        return self.data_sampler.decoder_seq_len or self.data_sampler.seq_len

    def _configure_launcher(self) -> None:
        # Even with nothing to launch, Lightning's launcher would overrule the process's thread count.
        if not (self.cluster_environment and self.cluster_environment.creates_processes_externally):
            super()._configure_launcher()

    def setup_distributed(self) -> None:
        """As Lightning's, but with no `device_id`, for the reason that `join_process_group` gives."""
        reset_seed()
        fix_reduction_order()
        self.set_world_ranks()
        backend = self._process_group_backend = self._get_process_group_backend()
        _init_dist_connection(cast(ClusterEnvironment, self.cluster_environment), backend, timeout=self._timeout)

    def setup_environment(self) -> None:
        super().setup_environment()
        self._check_layout()
        moe = self._module.moe_spec
        self._groups = self._groups or create_groups(self.root_device, self.parallel, moe, self._group_timeout)
        self._trainer._accelerator_connector.use_distributed_sampler = False  # the data sampler divides
        self.data_sampler.connect(self._trainer)
        self.data_sampler.setup(self.global_rank)

    def _check_layout(self) -> None:
        """Once the workers have met. A job's spec has been checked long before."""

    def setup(self, trainer: pl.Trainer) -> None:
        if self.accelerator:
            self.accelerator.setup(trainer)
        griffin = self._module.build_part()
        if self._replica is None or self._replica.griffin is not griffin:
            self._replica = Replica(
                griffin, self.mixed_precision, self.parallel, self._module.seed, gathers_late=self._gathers_late
            )
        if trainer.state.fn == TrainerFn.FITTING:
            if not self.optimizers:  # a second `fit` goes on with the same moments
                self.setup_optimizers(trainer)
            if not trainer.global_step:
                self._count_from(self.data_sampler.init_global_step)

    def teardown(self) -> None:
        """Lightning would move the weights to the CPU, away from Megatron's buffers that hold them."""

    def process_dataloader(self, dataloader: object) -> StepLoader:
        return self.step_loader(cast(DataLoader[Any], dataloader), "train" if self._trainer.training else "validation")

    def step_loader(self, loader: DataLoader[Any], mode: str) -> StepLoader:
        batch_sampler = getattr(loader, "batch_sampler", None)
        if hasattr(batch_sampler, "_batch_sampler"):  # Lightning's wrapper, to predict
            loader = copy(loader)
            vars(loader)["batch_sampler"] = batch_sampler = cast(Any, batch_sampler)._batch_sampler
        if not isinstance(batch_sampler, RankBatchSampler):
            loader = copy(loader)
            vars(loader)["mode"] = mode
            loader = self.data_sampler.transform_dataloader(loader)
        # Expert ranks exchange equal shapes, and sequence ranks take equal parts.
        may_be_shorter = self.parallel.expert == 1 and not self.parallel.splits_sequence
        return StepLoader(loader, self._sample_length, self.root_device, may_be_shorter=may_be_shorter)

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        return True

    @property
    def lightning_restore_optimizer(self) -> bool:
        return False

    def lightning_module_state_dict(self) -> dict[str, Any]:
        """Empty: `save_checkpoint` adds the shards."""
        return {}

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        """Nothing is left to do: `load_checkpoint` fills the weights in place."""

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        if not isinstance(storage_options, BackgroundSaver | None):
            raise TypeError("MegatronStrategy takes no storage_options")
        # Lightning's loop counters are its own internals, and all follow from the step.
        common = {key: value for key, value in checkpoint.items() if key not in ("loops", "state_dict")}
        common["precision"] = common.pop(type(self.precision_plugin).__qualname__, None)  # by a name that no class owns
        common["consumed_samples"] = self.data_sampler.consumed_samples
        if self.optimizers:
            shards = self._optimizer.shards(weights_only="optimizer_states" not in checkpoint)
        else:
            shards = self.replica.weight_shards()
        shards += self.replica.untrained_shards()
        if storage_options:
            storage_options.start(common, shards)
        else:
            write_together(locate(filepath), common, shards)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        with damage_shared():
            stored = open_checkpoint(
                source := Checkpoint.at(locate(checkpoint_path)), self.global_rank, self.world_size
            )
        common, is_fitting = stored.state(may_unpickle=not weights_only), self._trainer.state.fn == TrainerFn.FITTING
        if is_fitting and not common.get("optimizer_states"):
            raise ValueError(f"{checkpoint_path} holds only weights; resuming needs a checkpoint with the optimizer")

        def fill(shards: list[Shard]) -> None:
            untrained = self.replica.untrained_shards()
            if source.attempt is None:  # format 1 lacks frozen parameters
                untrained = [shard for shard in untrained if stored.holds(shard.name)]
            with damage_shared():
                stored.fill([*shards, *untrained])

        if not is_fitting:
            fill(self.replica.weight_shards())
            return common
        self.mixed_precision.load_state_dict(common["precision"])  # first, as FP8 weights are made with its scales
        self._optimizer.restore(common["optimizer_states"][0], fill)
        self.data_sampler.init_consumed_samples = common["consumed_samples"]
        self.data_sampler.init_global_step = common["global_step"]
        self._count_from(common["global_step"])
        return common

    def _count_from(self, step: int) -> None:
        loop = self._trainer.fit_loop.epoch_loop
        loop._batches_that_stepped = step
        for tracker in (loop.manual_optimization.optim_step_progress.total, loop.batch_progress.total):
            vars(tracker).update(dict.fromkeys(vars(tracker), step))
