"""Adam's settings, with the defaults of Apex's and torch's optimizers."""

from tiercel.nemo.conversion import Conversion

_SHARDED = ("distributed_fused_adam", "mcore_distributed_optim")
_ADAMW = ("fused_adam", "megatron_fused_adam", "adamw", *_SHARDED)
_RENAMED = {
    **{f"model.optim.{key}": f"optimizer.{key}" for key in ("lr", "weight_decay", "betas", "eps")},
    "trainer.gradient_clip_val": "optimizer.clip_grad",
}
_IMPLIED = {
    "model.optim.name": _ADAMW,
    "model.optim.adam_w_mode": (True,),
    "model.optim.bias_correction": (True,),
    "model.optim.amsgrad": (False,),
    "trainer.gradient_clip_algorithm": ("norm",),
}


def convert_optimizer(nemo: Conversion) -> None:
    name = nemo.peek("model.optim.name")
    defaults = {
        "model.optim.lr": 1e-3,
        "model.optim.weight_decay": 0.01 if name == "adamw" else 0.0,
        "model.optim.betas": [0.9, 0.999],
        "trainer.gradient_clip_val": 0,
    }
    nemo.carry(_RENAMED, defaults)
    if (nemo.number("trainer.gradient_clip_val") or 0) < 0:
        nemo.keys["optimizer.clip_grad"] = 0
    nemo.keys["parallel.distributed_optimizer"] = name in _SHARDED
    nemo.imply(_IMPLIED)
    if name != "adam":
        nemo.require({"model.optim.name": _ADAMW}, "choose one of those in the config")
    if nemo.keys.get("optimizer.weight_decay"):
        nemo.differs(
            "model.optim.weight_decay", "NeMo also decays the embedding and the RG-LRU's parameters; Tiercel does not"
        )
        if nemo.is_unset("model.optim.name"):
            nemo.differs("model.optim.name", "unset, so Adam in NeMo, with the decay in the gradient; here AdamW")
    else:
        nemo.take_if("model.optim.name", "adam")  # which is AdamW where nothing decays
