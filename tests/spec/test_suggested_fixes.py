"""Following a message's advice gives a valid spec."""

import pytest

from tests.support import document
from tiercel.errors import SpecError
from tiercel.spec.job import JobSpec

FP8 = "fp8=hybrid"
ENGINE = f"{FP8} fp8_backend=transformer_engine"
GPU = "workers.accelerator=gpu model.num_attention_heads=2"
ENDS = "first_last_layers_bf16=true num_layers_at_end_in_bf16=1"
TORCH = "fp8_backend=torch"

# By section: a fault, the advice, and each way to follow it.
FIXES = {
    "model": [
        (
            "recompute_granularity=full activations_checkpoint_recurrent=true",
            "remove this or activations_checkpoint_recurrent",
            "recompute_granularity=null | activations_checkpoint_recurrent=null",
        ),
        ("model.block_options.mine.a=1", "remove this", "block_options=null"),
    ],
    "moe": [
        ("capacity_factor=0", "a positive factor, or null", "capacity_factor=1 | capacity_factor=null"),
        ("capacity_factor=0 dispatcher=allgather", "; use null for dropless", "capacity_factor=null"),
        ("capacity_factor=0 pad_to_capacity=true", "and remove pad_to", "capacity_factor=null pad_to_capacity=null"),
        ("pad_to_capacity=true", "set one, or remove", "capacity_factor=1 | pad_to_capacity=null"),
        ("pad_to_capacity=true load_balancing=sinkhorn", "capacity_factor; remove this key", "pad_to_capacity=null"),
        ("router_topk=1 pre_softmax=false", "set it to true", "pre_softmax=true"),
        ("load_balancing=bias aux_loss_coeff=1", "remove it", "aux_loss_coeff=null"),
    ],
    "optimizer": [
        ("decay=wsd wsd_decay_steps=11", "lengthen the run", "wsd_decay_steps=10 | train.max_steps=11"),
        ("decay=wsd wsd_decay_steps=6 lr_decay_steps=5", "raise lr_decay_steps", "lr_decay_steps=6"),
        ("wsd_decay_steps=2", "remove it, or set decay: wsd", "wsd_decay_steps=null | decay=wsd"),
        ("warmup_steps=2 warmup_tokens=9", "not both", "warmup_steps=null | warmup_tokens=null"),
        ("warmup_tokens=9 lr_decay_tokens=9", "raise it", "lr_decay_tokens=10"),
    ],
    "batch": [
        ("rampup_batch_size=[4,8,9]", "12 and is a multiple of micro_batch_size 2", "rampup_batch_size=[4,6,9]"),
        ("rampup_batch_size=null schedule=[[0,16],[4,8]]", "last and largest size must be", "schedule=[[0,8],[4,16]]"),
    ],
    "train": [
        ("max_tokens=9999", "set them to null", "max_steps=null | max_tokens=null"),
        ("profile_steps=[11]", "list steps up to 10", "profile_steps=[10]"),
        ("data.validation_fraction=0", "or set train.val_every to 0", "val_every=0 | data.validation_fraction=0.1"),
    ],
    "precision": [
        ("params_dtype=fp16", "set mode to 16-mixed", "mode=16-mixed"),
        ("params_dtype=fp32", "set mode to 32", "mode=32"),
        ("params_dtype=fp32 autocast_enabled=true", "set mode to bf16-mixed", "mode=bf16-mixed"),
        ("mode=32 params_dtype=bf16", "takes float32$", "params_dtype=float32"),
        ("fp16_hysteresis=1", "set that mode, or remove", "mode=16-mixed | fp16_hysteresis=null"),
        ("mode=32 fp8_margin=1", "and mode to bf16-mixed", f"fp8_margin=null | {FP8} mode=bf16-mixed"),
        (f"{FP8} num_layers_at_end_in_bf16=1", "true and fp8_recipe to tensorwise", f"{ENDS} fp8_recipe=tensorwise"),
        (
            f"{FP8} {ENDS} fp8_amax_history_len=4",
            "tensorwise, without fp8_amax_history_len",
            "fp8_recipe=tensorwise fp8_amax_history_len=null",
        ),
        (f"{FP8} {ENDS} fp8_recipe=mxfp8", "; use tensorwise", "fp8_recipe=tensorwise"),
        (
            f"{FP8} {ENDS} fp8_recipe=tensorwise model.num_layers=1",
            "remove it and its counts",
            "first_last_layers_bf16=null num_layers_at_end_in_bf16=null",
        ),
        (f"{ENGINE} fp8_recipe=blockwise", "torch with fp8_recipe tensorwise", f"{TORCH} fp8_recipe=tensorwise"),
        (
            f"{ENGINE} {GPU} fp8_wgrad=false fp8_param_gather=true",
            "torch, without fp8_param_gather",
            f"fp8_wgrad=null | {TORCH} fp8_param_gather=null",
        ),
        (
            f"{ENGINE} {GPU} fp8_multi_head_attention=true model.block_pattern=[recurrent]",
            "precision.fp8_multi_head_attention: no layer .* remove the key",
            "fp8_multi_head_attention=null",
        ),
    ],
}


def parse(section, settings):
    overrides = [each if "." in each.partition("=")[0] else f"{section}.{each}" for each in settings.split()]
    experts = ["moe.num_experts=4"] if section == "moe" else []
    return JobSpec.parse(document("x", *experts, *overrides))


@pytest.mark.parametrize(("section", "fault", "advice", "ways"), [(s, *case) for s in FIXES for case in FIXES[s]])
def test_the_suggested_fix_works(section, fault, advice, ways):
    with pytest.raises(SpecError, match=advice):
        parse(section, fault)
    for way in ways.split("|"):
        parse(section, f"{fault} {way}")
