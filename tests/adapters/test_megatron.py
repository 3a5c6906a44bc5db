"""The seams with megatron-core."""

import math
import warnings
import weakref
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support import document, run_job
from tiercel import JobSpec
from tiercel.adapters import megatron as cpu
from tiercel.adapters.megatron_import import silence_noise
from tiercel.distributed.megatron_configs import model_config
from tiercel.distributed.placement import Placement, cut, shards_of
from tiercel.driver.launchers import local
from tiercel.errors import RunFailed
from tiercel.model.parameters import placements
from tiercel.training import trainer as replica


@given(st.lists(st.integers(1, 5), min_size=1, max_size=3), st.data())
def test_the_shards_of_any_cut_rebuild_the_whole_tensor_without_its_padding(shape, data):
    padded = torch.arange(1, 1 + math.prod(shape)).view(shape)
    whole = padded[: data.draw(st.integers(1, shape[0]))]
    placement = Placement("w", tuple(whole.shape), (0,) * len(shape), tuple(shape), is_copy=False)
    cuts = sorted(data.draw(st.lists(st.integers(0, padded.numel()), max_size=3)))
    rebuilt = torch.zeros_like(whole)
    for start, stop in zip([0, *cuts], [*cuts, padded.numel()], strict=True):
        for shard in (
            box
            for own in shards_of("p", placement, padded.view(-1)[start:stop], start, is_copy=False)
            for box in cut(own, 5)
        ):
            rebuilt[tuple(slice(at, at + n) for at, n in zip(shard.offset, shard.data.shape, strict=True))] += (
                shard.data
            )
    assert torch.equal(rebuilt, whole)


def test_megatron_has_no_advice_on_a_model_with_many_experts():
    spec = JobSpec.parse(document("text.txt", "moe.num_experts=64"))
    with warnings.catch_warnings(record=True, action="always") as given_advice:
        silence_noise()
        model_config(spec.model, spec.moe, spec.parallel)
    assert not given_advice


def test_the_cpu_adapter_leaves_torch_itself_alone(tmp_path, text):
    before = (torch.zeros, torch.tensor, torch.cuda.current_device, torch.nn.Parameter.type)
    run_job(tmp_path, text, "train.max_steps=1")
    assert (torch.zeros, torch.tensor, torch.cuda.current_device, torch.nn.Parameter.type) == before


def test_a_finished_run_leaves_no_model_behind(tmp_path, text, monkeypatch):
    built = []
    monkeypatch.setattr(
        replica, "placements", lambda model, groups: built.append(weakref.ref(model)) or placements(model, groups)
    )
    run_job(tmp_path, text, "train.max_steps=1")
    assert {model() for model in built} == {None}


def _child_without(module, *arguments):
    cpu.ADAPTED_MODULES = set(cpu.ADAPTED_MODULES) - {module}
    local._child(*arguments)


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="with CUDA at hand, Megatron's assumption holds")
@pytest.mark.parametrize("module", cpu.ADAPTED_MODULES)
def test_every_adapted_module_still_needs_it(tmp_path, text, monkeypatch, module):
    monkeypatch.setattr(local, "_child", partial(_child_without, module))
    layout = "parallel.pipeline=2" if module.startswith("pipeline") else "parallel.tensor=2"
    with pytest.raises(RunFailed, match=r"CUDA|NVIDIA"):
        run_job(tmp_path, text, "moe={num_experts: 2, dispatcher: allgather}", "workers.count=2", layout)
