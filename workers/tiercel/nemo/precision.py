"""Mixed precision, loss scaling and FP8."""

from tiercel.nemo.conversion import Conversion

_FP16 = (16, "16", "16-mixed")
_MIXED = (*_FP16, "bf16", "bf16-mixed")
_LOSS_SCALING = {
    "model.native_amp_init_scale": "precision.fp16_initial_loss_scale",
    "model.native_amp_growth_interval": "precision.fp16_loss_scale_window",
    "model.hysteresis": "precision.fp16_hysteresis",
}


def _same(*keys: str) -> dict[str, str]:
    return {f"model.{key}": f"precision.{key}" for key in keys}


_FP8 = {
    **_same("fp8_recipe", "fp8_margin", "fp8_wgrad", "fp8_dot_product_attention", "fp8_multi_head_attention"),
    **_same("first_last_layers_bf16", "reuse_grad_buf_for_mxfp8_param_ag"),
    **dict.fromkeys(("model.fp8_params", "model.fp8_param_gather"), "precision.fp8_param_gather"),
}
_HISTORY = _same("fp8_amax_history_len", "fp8_amax_compute_algo")
_BF16_LAYERS = _same("num_layers_at_start_in_bf16", "num_layers_at_end_in_bf16")
_IMPLIED = {"model.fp8": (False,), "model.fp8_interval": (1,), "model.fp16_lm_cross_entropy": (False,)}


def convert_precision(nemo: Conversion) -> None:
    nemo.carry({"trainer.precision": "precision.mode"}, {"trainer.precision": 32})
    mode = nemo.keys.get("precision.mode")
    nemo.take_if("model.precision", mode)
    if not nemo.take("model.megatron_amp_O2") and mode in _MIXED:
        nemo.keys.update({"precision.params_dtype": "float32", "precision.autocast_enabled": True})
        if nemo.keys.get("parallel.pipeline", 1) != 1:
            nemo.differs("model.megatron_amp_O2", "without it, Tiercel's stages pass fp32 and NeMo's half precision")
    if mode in _FP16:
        nemo.carry(_LOSS_SCALING)
    if nemo.take_if("model.optim.grad_sync_dtype", "bf16", "fp16"):
        nemo.keys["precision.grad_reduce_in_fp32"] = False
    if nemo.peek("model.fp8"):
        _convert_fp8(nemo)
    nemo.imply({**_IMPLIED, "model.optim.grad_sync_dtype": ("fp32",)})


def _convert_fp8(nemo: Conversion) -> None:
    formats = [name for name in ("e4m3", "hybrid") if nemo.take(f"model.fp8_{name}")]
    nemo.keys["precision.fp8"] = [*formats, nemo.take("model.fp8")][0]  # NeMo also refuses FP8 without a format
    nemo.differs("model.fp8", "NeMo's Griffin stays in half precision all the same; the spec has FP8")
    nemo.carry(_FP8)
    if nemo.peek("model.fp8_recipe", "delayed") == "delayed":
        nemo.carry(_HISTORY)
    if nemo.peek("model.first_last_layers_bf16"):
        nemo.carry(_BF16_LAYERS, dict.fromkeys(_BF16_LAYERS, 1))
