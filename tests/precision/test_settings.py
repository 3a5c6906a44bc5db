"""The precision keys, in a spec and in both plugins."""

from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig, grad_scaler
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module

from tests.support import TINY_MODEL, document
from tiercel import FabricMegatronMixedPrecision, JobSpec, MegatronGriffinModel, MegatronMixedPrecision, to_fabric
from tiercel.adapters import megatron as cpu
from tiercel.errors import SpecError
from tiercel.precision.loss_scale import LossScale
from tiercel.resolving.validation import validate_spec
from tiercel.spec.precision import PrecisionSpec

PLUGINS = pytest.mark.parametrize("plugin_class", [MegatronMixedPrecision, FabricMegatronMixedPrecision])
ENGINE = "fp8: hybrid, fp8_backend: transformer_engine"


@pytest.mark.parametrize(
    ("mode", "spellings"),
    [("32", [32, "32-true", "fp32"]), ("bf16-mixed", ["bf16"]), ("16-mixed", [16, "16", "fp16", "fp16-mixed"])],
)
def test_spellings(text, mode, spellings):
    assert {JobSpec(**{**document(text), "precision": spelling}).precision.mode for spelling in spellings} == {mode}


@pytest.mark.parametrize(
    ("keys", "refused"),
    [
        ("mode: 32, fp8: e4m3", "fp8"),
        ("fp8: e5m2", "fp8"),
        ("fp8_margin: 1", "fp8_margin"),
        ("mode: bf16, fp16_hysteresis: 1", "fp16_hysteresis"),
        ("mode: 16, fp16_loss_scale: 8, fp16_loss_scale_window: 5", "fp16_loss_scale_window"),
        ("mode: 16, fp16_initial_loss_scale: 2, fp16_min_loss_scale: 4", "fp16_min_loss_scale"),
        ("mode: 16, params_dtype: bf16", "params_dtype"),
        ("mode: 16, params_dtype: fp32", "params_dtype"),
        ("mode: 32, pipeline_dtype: bf16", "pipeline_dtype"),
        ("mode: 32, autocast_enabled: true", "autocast_enabled"),
        ("mode: bf16, autocast_dtype: fp16", "autocast_dtype"),
        ("params_dtype: bf16", "params_dtype"),
        ("fp8: e4m3, fp8_recipe: tensorwise, fp8_amax_history_len: 4", "fp8_amax_history_len"),
        ("fp8: e4m3, first_last_layers_bf16: true, num_layers_at_end_in_bf16: 1", "first_last_layers_bf16"),
        ("fp8: e4m3, fp8_recipe: tensorwise, num_layers_at_end_in_bf16: 1", "num_layers_at_end_in_bf16"),
        ("fp8: e4m3, fp8_recipe: tensorwise, first_last_layers_bf16: true", "first_last_layers_bf16"),
        (
            "fp8: e4m3, fp8_recipe: tensorwise, first_last_layers_bf16: true, num_layers_at_end_in_bf16: 3",
            "first_last_layers_bf16",
        ),
        ("fp8: e4m3, fp8_recipe: mxfp8", "fp8_recipe"),
        ("fp8: e4m3, fp8_recipe: blockwise, fp8_backend: torch", "fp8_recipe"),
        ("fp8: e4m3, fp8_param_gather: true", "fp8_param_gather"),
        ("fp8: e4m3, fp8_backend: torch, fp8_multi_head_attention: true", "fp8_multi_head_attention"),
        (f"{ENGINE}, fp8_wgrad: false", "fp8_wgrad fp8_backend"),
        (f"{ENGINE}, fp8_recipe: blockwise, fp8_margin: 1", "fp8_margin fp8_backend"),
        (f"{ENGINE}, reuse_grad_buf_for_mxfp8_param_ag: true", "reuse_grad_buf_for_mxfp8_param_ag fp8_backend"),
        (ENGINE, "fp8_backend"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(text, keys, refused):
    with pytest.raises(SpecError) as caught:
        validate_spec(document(text, f"precision={{{keys}}}", "model.num_attention_heads=2"))
    assert [problem.path for problem in caught.value.problems] == [("precision", key) for key in refused.split()]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model.ffn_hidden_size=40", "model.ffn_hidden_size in multiples of 16"),
        ("batch.seq_length=9", "batch.seq_length in multiples of 16"),
        ("precision.fp8_dot_product_attention=true", "neither a window nor documents"),
        ("precision.fp8_param_gather=true parallel.distributed_optimizer=false", "needs parallel.distributed"),
    ],
)
def test_the_engines_limits_are_checked_without_a_gpu(text, overrides, message):
    keys = (f"precision={{{ENGINE}}}", "workers.accelerator=gpu", "model.num_attention_heads=2")
    assert JobSpec.parse(document(text, *keys)).precision.fp8 == "hybrid"
    with pytest.raises(SpecError, match=message):
        JobSpec.parse(document(text, *keys, *overrides.split()))


def test_fp8_settles_the_mode_and_the_back_end_once(text):
    spec = JobSpec(**document(text, "precision.fp8=hybrid", "workers.accelerator=auto", "model.num_attention_heads=2"))
    first = spec.resolve(gpus_available=True, has_engine=lambda: False)
    with_engine = partial(spec.resolve, has_engine=lambda: True)
    later = [with_engine(gpus_available=gpus, previous=before) for gpus, before in ((True, first), (False, None))]
    assert {(s.precision.mode, s.precision.fp8_backend) for s in (first, *later)} == {("bf16-mixed", "torch")}
    assert with_engine(gpus_available=True).precision.fp8_backend == "torch"

    def changed(precision):
        keys = (f"precision={precision}", "workers.accelerator=auto", "model.num_attention_heads=2")
        return partial(JobSpec(**document(text, *keys)).resolve, gpus_available=True, has_engine=lambda: True)

    blockwise = changed("{fp8: hybrid, fp8_recipe: blockwise}")(previous=first)
    later = changed("{fp8: hybrid}")(previous=blockwise)
    assert {each.precision.fp8_backend for each in (blockwise, later)} == {"transformer_engine"}


def test_the_old_name_warns_and_must_agree():
    with pytest.warns(FutureWarning, match="fp8_param_gather"):
        assert PrecisionSpec(fp8="e4m3", fp8_params=True) == PrecisionSpec(fp8="e4m3", fp8_param_gather=True)
    with pytest.warns(FutureWarning), pytest.raises(ValueError, match="contradicts"):
        MegatronMixedPrecision("bf16", fp8="e4m3", fp8_params=True, fp8_param_gather=False)


def converted(plugin):
    model = TransformerConfig(
        num_layers=4, hidden_size=8, num_attention_heads=1, num_moe_experts=2, moe_ffn_hidden_size=8
    )
    return [plugin.convert_config(config) for config in (model, OptimizerConfig(), DistributedDataParallelConfig())]


@PLUGINS
def test_configs_get_megatrons_names(plugin_class):
    model, optimizer, ddp = converted(plugin_class(16, fp16_hysteresis=5, fp16_min_loss_scale=None))
    assert {model.params_dtype, model.pipeline_dtype, model.autocast_dtype} == {torch.float16}
    assert (optimizer.fp16, optimizer.hysteresis, optimizer.min_loss_scale) == (True, 5, 1)
    assert (optimizer.initial_loss_scale, ddp.grad_reduce_in_fp32) == (2**32, True)
    keys = {"fp8": "hybrid", "fp8_param_gather": True, "fp8_margin": 2, "autocast_enabled": True}
    model, _, ddp = converted(plugin_class("bf16", pipeline_dtype=torch.float32, **keys))
    assert (model.fp8, model.fp8_margin, model.pipeline_dtype) == ("hybrid", 2, torch.float32)
    assert (model.bf16, model.fp8_param, model.enable_autocast, ddp.fp8_param_gather) == (True,) * 4


@pytest.mark.parametrize(
    "keys",
    [
        {"fp16_initial_loss_scale": 64, "fp16_min_loss_scale": 2, "fp16_loss_scale_window": 9, "fp16_hysteresis": 3},
        {"fp16_loss_scale": 4, "params_dtype": torch.float32, "autocast_enabled": True, "grad_reduce_in_fp32": False},
        {"fp8": "e4m3", "fp8_amax_history_len": 7, "fp8_amax_compute_algo": "max", "fp8_wgrad": False},
        {"fp8": "hybrid", "fp8_recipe": "mxfp8", "fp8_param_gather": True, "reuse_grad_buf_for_mxfp8_param_ag": True},
    ],
)
def test_the_conversion_to_fabric_keeps_every_setting(keys):
    plugin = MegatronMixedPrecision("16-mixed", **keys)
    assert to_fabric(plugin).spec == plugin.spec != MegatronMixedPrecision("16-mixed").spec


@PLUGINS
def test_a_module_is_wrapped_once_and_a_foreign_optimizer_refused(plugin_class):
    plugin = plugin_class("bf16")
    wrapped = plugin.convert_module(MegatronGriffinModel({**TINY_MODEL, "vocab_size": 9}))
    assert isinstance(wrapped, Float16Module)
    assert plugin.convert_module(wrapped) is wrapped
    assert {parameter.dtype for parameter in wrapped.parameters()} == {torch.bfloat16}
    assert plugin.convert_output([torch.ones(1).bfloat16()])[0].dtype == torch.float32

    class Optimizer:
        config = OptimizerConfig(fp16=True)

    with pytest.raises(ValueError, match="not built for bf16-mixed"):
        plugin.convert_optimizer(Optimizer())
    with pytest.raises(ValueError, match=r"precision\.mode"):
        plugin_class("bf16-mixd")
    with pytest.raises(ValueError, match="blockwise needs Transformer Engine"):
        plugin_class("bf16", fp8="e4m3", fp8_recipe="blockwise").convert_module(
            MegatronGriffinModel({**TINY_MODEL, "vocab_size": 9})
        )


@given(st.lists(st.booleans(), max_size=40), st.integers(1, 3), st.integers(1, 4))
def test_the_loss_scale_follows_megatrons(overflows, hysteresis, window):
    keys = {"fp16_initial_loss_scale": 16, "fp16_loss_scale_window": window, "fp16_hysteresis": hysteresis}
    ours = LossScale(PrecisionSpec(mode=16, **keys))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(grad_scaler, "torch", cpu._TORCH_ON_CPU)
        theirs = grad_scaler.DynamicGradScaler(16, 1, 2.0, 0.5, window, hysteresis)
        for overflowed in overflows:
            ours.update(overflowed=overflowed)
            theirs.update(overflowed)
            assert ours.value == theirs.scale.item()
