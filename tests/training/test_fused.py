"""The fused paths that every job takes, against the plain ones."""

import gzip
import json
from functools import cache
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

from tests.support import assert_same_run, run_job, run_plain_job, weights
from tiercel.checkpoints.manager import HostBuffer
from tiercel.distributed.placement import whole_shard
from tiercel.kernels import cross_entropy
from tiercel.optimizers.sharded import ShardedOptimizer
from tiercel.training.loss import CrossEntropyLoss

pytestmark = pytest.mark.slow

_EXPERTS = "moe.num_experts=4 moe.ffn_hidden_size=32"
MODELS = {
    "dense": "model.num_layers=4",
    "a large head": "model.vocab_size=4000",
    "an odd vocabulary": "model.vocab_size=259 model.num_layers=1",
    "fp16": "precision.mode=16-mixed precision.fp16_loss_scale=64",
    "dropless": f"{_EXPERTS} moe.router_topk=3 model.recompute_granularity=full",
    "many experts": "moe.num_experts=10 moe.ffn_hidden_size=8 moe.capacity_factor=1.2",
    "capacity": f"{_EXPERTS} moe.capacity_factor=0.9 model.num_layers=4",
}
CASES = [
    ("dense", 1, "", False),
    ("dense", 2, "pipeline=2 interleave=2", False),
    ("dropless", 2, "expert=2", False),
    ("many experts", 2, "expert=2", False),
    ("fp16", 1, "", True),
    ("dense", 4, "tensor=2", True),
    ("an odd vocabulary", 2, "tensor=2", False),
    ("an odd vocabulary", 2, "tensor=2 sequence=false", True),
    ("dense", 2, "distributed_optimizer=false", True),
    ("a large head", 4, "pipeline=2", True),
    ("dropless", 4, "tensor=2 expert=2", True),
    ("capacity", 4, "expert=2 pipeline=2 interleave=2", True),
    ("capacity", 4, "expert=4 context=2", True),
]


@pytest.fixture(scope="module")
def plain(tmp_path_factory, text):
    @cache
    def run(model):
        run_dir = tmp_path_factory.mktemp("plain")
        return run_plain_job(run_dir, text, *MODELS[model].split()), weights(run_dir)

    return run


@pytest.mark.parametrize(
    ("model", "workers", "layout"), [pytest.param(*case[:3], marks=[pytest.mark.thorough] * case[3]) for case in CASES]
)
def test_a_fused_run_is_the_plain_one(tmp_path, text, plain, model, workers, layout):
    keys = (*MODELS[model].split(), f"workers.count={workers}", *(f"parallel.{key}" for key in layout.split()))
    assert_same_run(run_job(tmp_path, text, *keys), plain(model)[0], 4e-3 if model == "fp16" else 1e-4)
    if model != "fp16":
        assert_close(weights(tmp_path), plain(model)[1], atol=2e-4, rtol=0)


def test_experts_compute_while_their_next_chunk_travels_in_both_passes(tmp_path, text):
    keys = (*_EXPERTS.split(), "model.num_layers=1", "workers.count=2", "parallel.expert=2", "moe.capacity_factor=1")
    run_job(tmp_path, text, *keys, "train={max_steps: 1, val_every: 0, profile_steps: [1]}")
    events = json.loads(gzip.decompress(min((tmp_path / "profiles").iterdir()).read_bytes()))["traceEvents"]
    letters = {"_Paired": " ", "_PairedBackward": " ", "c10d::alltoall_base_": "a"}  # a space alone is a wait
    letters |= {"tiercel::glu": "c", "tiercel::glu_backward": "c"}
    order = "".join(letters.get(event["name"], "") for event in sorted(events, key=lambda event: event.get("ts", 0)))
    assert order.startswith(" aaaa c a c a " + " aa c aa c aa ")  # the routing weights travel beside the tokens


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_save_has_the_values_from_before_the_next_update(device):
    weight = torch.ones(2**20, device=device)
    (copy,), wait = HostBuffer().copy([whole_shard("weight", weight)])
    weight.zero_()
    wait()
    assert (copy.data.sum(), device == "cpu" or copy.data.is_pinned()) == (2**20, True)


@pytest.mark.parametrize("is_fused", [False, True])
def test_scaling_the_loss_scales_every_gradient(tmp_path, text, monkeypatch, is_fused):
    compute, step, gradients = CrossEntropyLoss.__call__, ShardedOptimizer.step, {}

    def run(factor):
        def scaled(loss, *inputs):
            assert bool(loss.main_grad) == is_fused
            output = compute(loss, *inputs)
            return output if factor == 1 else output._replace(sum=factor * output.sum)

        def keep_gradients(optimizer, *closure, **options):
            gradients[factor] = [parameter.main_grad.clone() for parameter in optimizer._parameters]
            return step(optimizer, *closure, **options)

        monkeypatch.setattr(CrossEntropyLoss, "__call__", scaled)
        monkeypatch.setattr(ShardedOptimizer, "step", keep_gradients)
        (run_job if is_fused else run_plain_job)(tmp_path / str(factor), text, "train={max_steps: 1, val_every: 0}")

    run(1)
    run(3)
    assert all(gradient.any() for gradient in gradients[1])
    assert_close(gradients[3], [3 * gradient for gradient in gradients[1]], rtol=1e-4, atol=1e-6)


def test_the_fused_loss_computes_each_micro_batchs_logits_once(tmp_path, text):
    with mock.patch.object(cross_entropy, "_chunked", wraps=cross_entropy._chunked) as chunked:
        (record,) = run_job(tmp_path, text, "train={max_steps: 1, val_every: 0}", "moe.num_experts=2")
    with_gradients = [call for call in chunked.call_args_list if call.args[4] is not None]
    assert len(with_gradients) == record["global_batch_size"] // 2
