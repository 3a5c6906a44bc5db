"""Ray Train's trainer, as Tiercel uses it. Importing this imports Ray."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ray.train.backend import Backend, BackendConfig
from ray.train.v2._internal.callbacks.datasets import DatasetsCallback
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
from ray.train.v2._internal.execution.callback import WorkerGroupCallback
from ray.train.v2._internal.execution.scaling_policy import FixedScalingPolicy
from ray.train.v2.api.config import FailureConfig, LoggingConfig, RunConfig, ScalingConfig
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from tiercel.control.attempt import Attempt

_NO_RETRIES = FailureConfig(max_failures=0, controller_failure_limit=0, max_preemption_failures=0)
_FOR_EVER_S = 10**8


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


class _NoRequests(FixedScalingPolicy):
    """The workers' placement group is request enough. Ray Train would add one that overwrites other people's, and that
    keeps idle nodes for three minutes after its controller was killed."""

    def after_controller_start(self, train_run_context: Any) -> None:
        pass

    def _maybe_send_resource_request(self) -> None:
        pass


class AttemptTrainer(DataParallelTrainer):
    """One worker group, started once. Ray Train would start it again from the attempt's first checkpoint, and so
    repeat steps: restarts, resizes and time-outs are the driver's."""

    def __init__(
        self, work: Callable[[dict[str, Any]], None], attempt: Attempt, scratch: Path, nodes: list[str]
    ) -> None:
        """`scratch` is on the driver's machine. Ray Train wants a folder, though it stores nothing of ours.

        `nodes` has one for each worker, or is empty.
        """
        workers = attempt.spec.workers
        scaling: Any = ScalingConfig(
            num_workers=attempt.workers,
            use_gpu=workers.accelerator == "gpu",
            resources_per_worker={"CPU": workers.cpus},
            label_selector=[{"ray.io/node-id": node} for node in nodes] or None,
        )
        run: Any = RunConfig(
            name="ray",
            storage_path=str(scratch),
            failure_config=_NO_RETRIES,
            logging_config=LoggingConfig("CRITICAL"),
        )
        os.environ["RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S"] = str(_FOR_EVER_S)
        os.environ["RAY_TRAIN_WORKER_HEALTH_CHECK_TIMEOUT_S"] = str(attempt.peer_timeout.total_seconds())
        super().__init__(
            work,
            train_loop_config={"attempt": attempt, "scratch": scratch},
            backend_config=_BackendConfig(),
            scaling_config=scaling,
            run_config=run,
        )
        self._scaling_policy = _NoRequests(scaling)
        self.controller: Any = None

    def _initialize_and_run_controller(self, **parts: Any) -> Any:
        return super()._initialize_and_run_controller(**{**parts, "scaling_policy": self._scaling_policy})

    def _create_default_callbacks(self) -> list[Any]:
        """Two processes fewer start. The cleaner fails beside a second Ray, so the launcher does its work."""
        wanted = (c for c in super()._create_default_callbacks() if not isinstance(c, PlacementGroupCleanerCallback))
        return [_NoDatasets() if isinstance(callback, DatasetsCallback) else callback for callback in wanted]

    def _register_sigint_handler(self, controller: Any) -> None:
        """Ray Train would take Ctrl-C and abort without saving. Here it also shows its controller."""
        self.controller = controller
