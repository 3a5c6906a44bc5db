"""Lightning's hooks under megatron-core's schedules: which a subclass may override, and what to do for the rest."""

import warnings
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.utilities.model_helpers import is_overridden

from tiercel.optimizers.sharded import ShardedOptimizer

_NEVER_CALLED = {
    "backward": "megatron-core runs the backward passes; use on_before_backward or on_after_backward",
    "configure_gradient_clipping": "set the optimizer's clip_grad, or change gradients in on_before_optimizer_step",
    "lr_scheduler_step": "set the optimizer's schedule keys, or change the groups' lr in optimizer_step",
}


def is_hooked(module: pl.LightningModule, hook: str) -> bool:
    return any(is_overridden(hook, listener) for listener in (*module.trainer.callbacks, module))  # type: ignore[attr-defined]


def call_hook(module: pl.LightningModule, hook: str, *arguments: Any) -> None:
    """Lightning leaves these out under manual optimization."""
    for callback in module.trainer.callbacks:  # type: ignore[attr-defined]
        getattr(callback, hook)(module.trainer, module, *arguments)
    getattr(module, hook)(*arguments)


def check_overrides(module: Any, base: type) -> None:
    name = type(module).__name__
    for hook, instead in _NEVER_CALLED.items():
        if is_overridden(hook, module):
            raise TypeError(f"{name}.{hook} would never be called: {instead}")
    if module.automatic_optimization:
        raise TypeError(f"{name} steps its own optimizer; leave automatic_optimization False")
    add_a_block = "to change the model, install a block in the entry point group tiercel.blocks"
    if is_overridden("forward", module, base):
        warnings.warn(f"training and validation do not go through {name}.forward; {add_a_block}", stacklevel=1)
    own = [key for key, each in module.named_parameters() if each.requires_grad and not key.startswith("griffin.")]
    if own:
        raise TypeError(f"{name}.{own[0]} would be neither trained nor saved; freeze it or, {add_a_block}")


def check_optimizers(module: Any, optimizers: list[Any], schedulers: list[Any]) -> None:
    method = f"{type(module).__name__}.configure_optimizers"
    if len(optimizers) != 1 or not isinstance(optimizers[0], ShardedOptimizer):
        raise TypeError(
            f"{method} must return super().configure_optimizers(), as the weights are sharded. For another optimizer, "
            "install its class in the entry point group tiercel.optimizers, and pass optimizer={'name': ...}"
        )
    if schedulers:
        raise TypeError(f"the scheduler of {method} would never step: {_NEVER_CALLED['lr_scheduler_step']}")
