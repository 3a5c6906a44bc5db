"""Every change that Tiercel makes to megatron-core 0.16.1 on all devices, each with its reason."""

import megatron.core.optimizer


def apply_repairs() -> None:
    # Megatron picks its Adam by what is installed, and each keeps its state differently. With torch's
    # everywhere, updates and checkpoints do not depend on whether Transformer Engine or Apex is there.
    megatron.core.optimizer.USING_PYTORCH_OPTIMIZER = True
