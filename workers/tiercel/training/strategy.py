"""`MegatronStrategy`: Lightning's loop over megatron-core's process groups, DDP and sharded checkpoints."""

from collections.abc import Mapping
from copy import copy
from datetime import timedelta
from typing import Any, cast

import lightning.pytorch as pl
import torch
from lightning.fabric.plugins import ClusterEnvironment
from lightning.pytorch.plugins import Precision
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from torch.utils.data import DataLoader

from tiercel.checkpoints.reading import damage_shared, open_checkpoint
from tiercel.checkpoints.writing import write_together
from tiercel.data.sampler import MegatronDataSampler, RankBatchSampler
from tiercel.megatron.groups import DEFAULT_TIMEOUT, Groups, create_groups
from tiercel.precision.plugin import MegatronMixedPrecision
from tiercel.runs.checkpoints import Checkpoint
from tiercel.spec.errors import SpecError
from tiercel.spec.fp8 import check_fp8
from tiercel.spec.layout import ParallelSpec, check_model, check_sequence, check_workers
from tiercel.stores import locate
from tiercel.training.batches import StepLoader
from tiercel.training.replica import Replica
from tiercel.training.saving import BackgroundSaver


class MegatronStrategy(DDPStrategy):
    """Runs a `MegatronGriffinModel`. Checkpoints are folders, and load on any layout."""

    strategy_name = "megatron"
    # Then no callback reads the weights or what is logged.
    runs_a_job = False

    def __init__(
        self,
        tensor_model_parallel_size: int = 1,
        pipeline_model_parallel_size: int = 1,
        *,
        expert_model_parallel_size: int = 1,
        sequence_parallel: bool | None = None,
        data_sampler: MegatronDataSampler,
        distributed_optimizer: bool = True,
        cluster_environment: ClusterEnvironment | None = None,
        timeout: timedelta = DEFAULT_TIMEOUT,
    ) -> None:
        super().__init__(cluster_environment=cluster_environment, timeout=timeout)
        self._group_timeout = timeout
        self.data_sampler = data_sampler
        parallel = {
            "tensor": tensor_model_parallel_size,
            "pipeline": pipeline_model_parallel_size,
            "expert": expert_model_parallel_size,
            "sequence": sequence_parallel,
            "distributed_optimizer": distributed_optimizer,
        }
        self.parallel = ParallelSpec.parse(parallel, "parallel")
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
    def _trainer(self) -> pl.Trainer:
        return cast(pl.LightningModule, self.lightning_module).trainer

    @property
    def _sample_length(self) -> int:
        return self.data_sampler.decoder_seq_len or self.data_sampler.seq_len

    def _configure_launcher(self) -> None:
        # Even with nothing to launch, Lightning's launcher would overrule the process's thread count.
        if not (self.cluster_environment and self.cluster_environment.creates_processes_externally):
            super()._configure_launcher()

    def setup_environment(self) -> None:
        if not isinstance(self.precision_plugin, MegatronMixedPrecision):
            if type(self.precision_plugin) is not Precision:
                raise ValueError("use Trainer(plugins=MegatronMixedPrecision(...)) instead of precision=...")
            self.precision_plugin = MegatronMixedPrecision("32")
        module = cast(Any, self.lightning_module)
        if not hasattr(module, "griffin"):
            raise TypeError(f"MegatronStrategy runs a MegatronGriffinModel, not {type(module).__name__}")
        super().setup_environment()
        if problems := [
            *check_workers(self.parallel, self.world_size),
            *check_sequence(self.parallel, self._sample_length),
            *check_model(self.parallel, module.model_spec, module.moe_spec),
            *check_fp8(self.mixed_precision.spec, module.model_spec, module.moe_spec, self.parallel),
        ]:
            raise SpecError(problems)
        self._groups = self._groups or create_groups(
            self.root_device, self.parallel, module.moe_spec, self._group_timeout
        )
        self._trainer._accelerator_connector.use_distributed_sampler = False  # the data sampler divides
        self.data_sampler.connect(self._trainer)
        self.data_sampler.setup(self.global_rank)

    def setup(self, trainer: pl.Trainer) -> None:
        if self.accelerator:
            self.accelerator.setup(trainer)
        griffin = cast(Any, self.lightning_module).griffin
        if self._replica is None or self._replica.griffin is not griffin:
            self._replica = Replica(griffin, self.mixed_precision, self.parallel, gathers_late=self.runs_a_job)
        if trainer.state.fn == TrainerFn.FITTING:
            if not self.optimizers:  # a second `fit` goes on with the same moments
                self.setup_optimizers(trainer)
            if not trainer.global_step:
                self._count_from(self.data_sampler.init_global_step)

    def teardown(self) -> None:
        """Lightning would move the weights to the CPU, away from Megatron's buffers that hold them."""

    def process_dataloader(self, dataloader: object) -> StepLoader:
        loader = cast(DataLoader[Any], dataloader)
        batch_sampler = getattr(loader, "batch_sampler", None)
        if hasattr(batch_sampler, "_batch_sampler"):  # Lightning's wrapper, to predict
            loader = copy(loader)
            vars(loader)["batch_sampler"] = batch_sampler = cast(Any, batch_sampler)._batch_sampler
        if not isinstance(batch_sampler, RankBatchSampler):
            loader = copy(loader)
            vars(loader)["mode"] = "train" if self._trainer.training else "validation"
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
            shards = cast(Any, self.optimizers[0]).shards(weights_only="optimizer_states" not in checkpoint)
        else:
            shards = self.replica.weight_shards()
        if storage_options:
            storage_options.start(common, shards)
        else:
            write_together(locate(filepath), common, shards)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        with damage_shared():
            stored = open_checkpoint(Checkpoint.at(locate(checkpoint_path)), self.global_rank, self.world_size)
        common, is_fitting = stored.state(may_unpickle=not weights_only), self._trainer.state.fn == TrainerFn.FITTING
        if is_fitting and not common.get("optimizer_states"):
            raise ValueError(f"{checkpoint_path} holds only weights; resuming needs a checkpoint with the optimizer")
        with damage_shared():
            stored.fill(cast(Any, self.optimizers[0]).shards() if is_fitting else self.replica.weight_shards())
        if not is_fitting:
            return common
        self.optimizers[0].load_state_dict(common["optimizer_states"][0])
        self.mixed_precision.load_state_dict(common["precision"])
        self.data_sampler.init_consumed_samples = common["consumed_samples"]
        self.data_sampler.init_global_step = common["global_step"]
        self._count_from(common["global_step"])
        return common

    def _count_from(self, step: int) -> None:
        loop = self._trainer.fit_loop.epoch_loop
        loop._batches_that_stepped = step
        for tracker in (loop.manual_optimization.optim_step_progress.total, loop.batch_progress.total):
            vars(tracker).update(dict.fromkeys(vars(tracker), step))
