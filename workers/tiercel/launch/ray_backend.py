"""The Ray Train backend of Tiercel's workers, which create their process group themselves."""

from ray.train.backend import Backend, BackendConfig


class _Backend(Backend):
    share_cuda_visible_devices = True  # NCCL reaches a node's other GPUs directly only if it can see them


class SharedDevices(BackendConfig):
    @property
    def backend_cls(self) -> type[Backend]:
        return _Backend
