"""Ray Train's trainer, as Tiercel uses it. Importing this imports Ray."""

from collections.abc import Callable
from typing import Any

from ray.train.backend import Backend, BackendConfig
from ray.train.v2._internal.callbacks.datasets import DatasetsCallback
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
from ray.train.v2._internal.execution.callback import WorkerGroupCallback
from ray.train.v2.api.config import LoggingConfig, RunConfig, ScalingConfig
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from tiercel.runs.attempt import Attempt


class _Backend(Backend):
    """It sets up nothing: the workers create their process group themselves."""

    share_cuda_visible_devices = True  # NCCL reaches a node's other GPUs directly only if it can see them


class _BackendConfig(BackendConfig):
    @property
    def backend_cls(self) -> type[Backend]:
        return _Backend


class _NoDatasets(WorkerGroupCallback):
    def before_init_train_context(self, workers: list[Any]) -> dict[str, list[Any]]:
        return {"dataset_shard_provider": [None] * len(workers)}


class AttemptTrainer(DataParallelTrainer):
    """One worker group. Restarts and resizes are the driver's, and no resume depends on Ray's bookkeeping."""

    def __init__(self, work: Callable[[dict[str, Any]], None], attempt: Attempt) -> None:
        workers = attempt.spec.workers
        scaling = ScalingConfig(
            num_workers=attempt.workers,
            use_gpu=workers.accelerator == "gpu",
            resources_per_worker={"CPU": workers.cpus},
        )
        run: Any = RunConfig(name="ray", storage_path=str(attempt.scratch), logging_config=LoggingConfig("CRITICAL"))
        super().__init__(
            work,
            train_loop_config={"attempt": attempt},
            backend_config=_BackendConfig(),
            scaling_config=scaling,
            run_config=run,
        )
        self.controller: Any = None

    def _create_default_callbacks(self) -> list[Any]:
        """Two processes fewer start. The cleaner fails beside a second Ray, so the launcher does its work."""
        wanted = (c for c in super()._create_default_callbacks() if not isinstance(c, PlacementGroupCleanerCallback))
        return [_NoDatasets() if isinstance(callback, DatasetsCallback) else callback for callback in wanted]

    def _register_sigint_handler(self, controller: Any) -> None:
        """Ray Train would take Ctrl-C and abort without saving. Here it also shows its controller."""
        self.controller = controller
