"""Tensor, sequence, pipeline and expert parallelism give the run of one worker on the plain paths."""

import json
import tempfile
from functools import cache
from pathlib import Path

import pytest
from hypothesis import event, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from tests.support import assert_same_run, column, document, results, run_job, run_plain_job, weights
from tiercel.errors import SpecError
from tiercel.resolving.validation import validate_spec

pytestmark = pytest.mark.slow

_EXPERTS = "moe.num_experts=4 moe.ffn_hidden_size=32 moe.z_loss_coeff=0.01"
MODELS = {
    "dense": "",
    "dropless": f"{_EXPERTS} moe.aux_loss_coeff=0.1",
    "capacity": f"{_EXPERTS} moe.capacity_factor=0.9",
    "sinkhorn": f"{_EXPERTS} moe.load_balancing=sinkhorn",
    "position": f"{_EXPERTS} moe.capacity_factor=0.8 moe.drop_policy=position moe.pad_to_capacity=false "
    "moe.load_balancing=seq_aux_loss moe.layer_freq=2",
    "allgather": f"{_EXPERTS} moe.dispatcher=allgather moe.router_topk=1 moe.layer_freq=3",
    "bias": f"{_EXPERTS} moe.load_balancing=bias moe.shared_expert_size=16 moe.capacity_factor=0.9",
    "hawk": "model.block_pattern=[recurrent] model.num_attention_heads=1 model.num_gate_blocks=2",
    "groups": "model.num_query_groups=2",
}
LAYOUTS = {
    "DP2": "workers.count=2",
    "TP2": "workers.count=2 parallel.tensor=2",
    "PP2": "workers.count=2 parallel.pipeline=2",
    "EP2": "workers.count=2 parallel.expert=2",
    "TP2 extended": "workers.count=2 parallel.tensor=2 moe.tp_extend_ep=true",
    "TP2 EP2": "workers.count=4 parallel.tensor=2 parallel.expert=2",
    "TP2 PP2": "workers.count=4 parallel.tensor=2 parallel.pipeline=2 model.recompute_granularity=full",
    "PP2 DP2": "workers.count=4 parallel.pipeline=2",
    "PP3": "workers.count=3 parallel.pipeline=3",
    "TP4": "workers.count=4 parallel.tensor=4",
    "TP2 whole sequence": "workers.count=2 parallel.tensor=2 parallel.sequence=false",
    "EP2 DP4 unsharded": "workers.count=4 parallel.expert=2 parallel.distributed_optimizer=false",
}
_EVERY_MOE = ("DP2", "TP2", "PP2", "EP2", "TP2 extended", "TP2 EP2", "TP2 PP2")
_TRIED = {
    "dense": ("TP2", "PP2", "TP2 PP2", "PP2 DP2", "TP2 whole sequence"),
    **dict.fromkeys(("dropless", "capacity", "sinkhorn"), _EVERY_MOE),
    "position": ("TP2", "PP3", "EP2 DP4 unsharded"),
    "allgather": ("TP2 EP2", "PP2 DP2"),
    "bias": ("TP2 extended", "TP2 EP2", "PP2 DP2"),
    "hawk": ("TP2",),
    "groups": ("TP2", "TP4"),
}
_ALWAYS = {
    "dense": ("PP2", "TP2 PP2"),
    "dropless": ("TP2 EP2", "TP2 extended"),
    "capacity": ("EP2",),
    "sinkhorn": ("DP2",),
    "bias": ("TP2 extended",),
    "position": ("PP3", "EP2 DP4 unsharded"),
    "allgather": ("PP2 DP2",),
    "groups": ("TP2",),
}
CASES = [
    pytest.param(model, layout, marks=() if layout in _ALWAYS.get(model, ()) else pytest.mark.thorough)
    for model, layouts in _TRIED.items()
    for layout in layouts
]


@pytest.fixture(scope="module")
def alone(tmp_path_factory, text):
    @cache
    def run(model, *overrides):
        run_dir = tmp_path_factory.mktemp(model)
        return run_plain_job(run_dir, text, *MODELS[model].split(), *overrides), weights(run_dir)

    return run


@pytest.mark.parametrize(("model", "layout"), CASES)
def test_every_layout_gives_one_workers_run(tmp_path, text, alone, model, layout):
    records = run_job(tmp_path, text, *MODELS[model].split(), *LAYOUTS[layout].split())
    assert_same_run(records, alone(model)[0], 1e-4)
    assert_close(weights(tmp_path), alone(model)[1], atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        ("capacity", "EP2"),
        ("dense", "TP2"),
        *(pytest.param("dense", layout, marks=pytest.mark.thorough) for layout in ("DP2", "PP2 DP2", "TP2 PP2", "TP4")),
        *(pytest.param("dropless", layout, marks=pytest.mark.thorough) for layout in _EVERY_MOE),
        pytest.param("position", "EP2 DP4 unsharded", marks=pytest.mark.thorough),
        pytest.param("allgather", "TP2 EP2", marks=pytest.mark.thorough),
    ],
)
def test_every_layout_gives_one_workers_run_in_bf16(tmp_path, text, alone, model, layout):
    """A rounded router logit can send a token to another expert, so the routers' statistics are not compared."""
    records = run_job(tmp_path, text, *MODELS[model].split(), *LAYOUTS[layout].split(), "precision=bf16")
    expected, _ = alone(model, "precision=bf16")
    assert_same_run(results(records), results(expected), 1e-2)


def test_a_checkpoint_continues_on_any_other_layout(tmp_path, text, alone):
    for stop_at, layout in zip((2, 4, 6, 8, None), ("EP2", None, "TP2", "TP2 PP2", "TP2 extended"), strict=True):
        keys = (*MODELS["capacity"].split(), *LAYOUTS.get(layout, "").split())
        records = run_job(tmp_path, text, *keys, stop_at=stop_at)
    assert column(records, "workers") == [2, 2, 1, 1, 2, 2, 4, 4, 2, 2]
    assert_same_run(records, alone("capacity")[0], 1e-4)


@pytest.mark.thorough
def test_a_sharded_bf16_resume_is_bit_for_bit(tmp_path, text):
    keys = (*MODELS["position"].split(), *LAYOUTS["TP2 PP2"].split(), "precision=bf16")
    run_job(tmp_path / "resumed", text, *keys, stop_at=5)
    assert results(run_job(tmp_path / "resumed", text, *keys)) == results(run_job(tmp_path / "straight", text, *keys))


def test_the_router_learns_the_same_however_a_batch_is_accumulated(tmp_path, text):
    def router(workers, coefficient):
        keys = (*MODELS["dropless"].split(), f"moe.aux_loss_coeff={coefficient}", f"workers.count={workers}")
        run_dir = tmp_path / f"{workers}-{coefficient}"
        run_job(run_dir, text, *keys, "batch.rampup_batch_size=null", "train.max_steps=4")
        return weights(run_dir)["layers.1.mlp.router.weight"]

    expected = router(1, 0.1)
    for workers in (2, 4):
        assert_close(router(workers, 0.1), expected, atol=1e-5, rtol=1e-4)
    assert (router(1, 0) - expected).abs().max() > 1e-3


def _often(usual, *others):
    return st.sampled_from([usual] * 2 * len(others) + list(others))


_moe = st.fixed_dictionaries(
    {
        "num_experts": _often(4, 1, 3),
        "router_topk": _often(2, 1),
        "layer_freq": _often(1, 2, 5),
        "ffn_hidden_size": _often(None, 3),
        "load_balancing": _often("aux_loss", "seq_aux_loss", "sinkhorn", "none", "bias"),
        "shared_expert_size": _often(None, 3, 4),
        "capacity_factor": _often(None, 0.01, 1.5, -1),
        "dispatcher": _often("alltoall", "allgather"),
        "tp_extend_ep": st.booleans(),
    }
)
_model = st.fixed_dictionaries(
    {
        "num_layers": _often(3, 1, 2),
        "hidden_size": _often(16, 24),
        "num_attention_heads": _often(2, 1, 3),
        "num_query_groups": _often(1, 2),
        "window_size": _often(3, 0),
        "block_pattern": st.lists(
            st.sampled_from(["recurrent", "attention", "global_attention"]), min_size=1, max_size=2
        ),
        "gated_linear_unit": st.booleans(),
    }
)
_layouts = st.sampled_from([(1, 1, 1), (2, 1, 1), (1, 2, 1), (1, 1, 2), (3, 1, 1), (2, 2, 1), (1, 2, 2), (2, 1, 2)])


@pytest.mark.thorough
@settings(max_examples=40)
@given(_model, _often(True, False), _moe, _layouts, _often(None, False), _often(6, 1, 2), st.sampled_from([32, "bf16"]))
def test_a_small_spec_is_refused_or_takes_a_step(text, model, is_moe, moe, layout, sequence, seq_length, precision):
    parallel = dict(zip(("tensor", "pipeline", "expert"), layout, strict=True), sequence=sequence)
    sections = {
        "model": model,
        "moe": moe if is_moe else None,
        "parallel": parallel,
        "precision": precision,
        "workers": {"count": layout[0] * layout[1] * layout[2], "accelerator": "cpu"},
        "batch": {"seq_length": seq_length, "micro_batch_size": 1, "global_batch_size": 3},
        "train": {"max_steps": 1, "val_samples": 1},
    }
    overrides = [f"{key}={json.dumps(value)}" for key, value in sections.items()]
    try:
        validate_spec(document(text, *overrides))
    except SpecError:
        event("refused")
        return
    with tempfile.TemporaryDirectory() as scratch:
        (record,) = run_job(Path(scratch), text, *overrides)
    assert record["grad_norm"] > 0
    assert record["val_loss"] > 0
