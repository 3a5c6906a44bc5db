"""Keys that leave a job's result alone are seen in what each worker holds and does."""

import gzip
import json

import pytest

from tests.support import run_job

pytestmark = pytest.mark.slow

EXPERTS = "moe={num_experts: 4, ffn_hidden_size: 24}"


def first_workers_step(run_dir, text, *keys):
    """Each operation's name with the shapes of its inputs."""
    run_job(run_dir, text, "workers.count=2", "train={max_steps: 1, val_every: 0, profile_steps: [1]}", *keys)
    events = json.loads(gzip.decompress(min((run_dir / "profiles").iterdir()).read_bytes()))["traceEvents"]
    return [(event["name"], event["args"].get("Input Dims")) for event in events if event.get("cat") == "cpu_op"]


def first_inputs(step, name):
    return [tuple(shapes[0]) for found, shapes in step if found == name]


def expert_weights(step):
    return {tuple(shapes[2]) for name, shapes in step if name == "_AccumulateWeightGradient"}


@pytest.mark.parametrize(
    ("keys", "shape"),
    [
        ("parallel.expert=2", (2, 24, 32)),
        ("parallel.tensor=2", (4, 12, 32)),
        ("parallel.tensor=2 moe.tp_extend_ep=true", (2, 24, 32)),
    ],
)
def test_a_worker_holds_its_part_of_the_experts(tmp_path, text, keys, shape):
    step = first_workers_step(tmp_path, text, EXPERTS, *keys.split())
    assert shape in expert_weights(step)
    assert set(first_inputs(step, "aten::rms_norm")) == {(16 if "tensor" in keys else 32, 2, 32)}
    assert "c10d::alltoall_base_" in dict(step) or keys == "parallel.tensor=2"


def test_tensor_ranks_may_keep_the_whole_sequence(tmp_path, text):
    step = first_workers_step(tmp_path, text, "parallel.tensor=2", "parallel.sequence=false")
    assert set(first_inputs(step, "aten::rms_norm")) == {(32, 2, 32)}
    assert set(first_inputs(step, "tiercel::convolution")) == {(32, 2, 16)}


def test_a_pipeline_stage_runs_only_its_layers(tmp_path, text):
    step = first_workers_step(tmp_path, text, "parallel.pipeline=2")
    assert len(first_inputs(step, "tiercel::glu")) == 2 * 2  # micro-batches, layers


def test_the_other_dispatcher_and_the_whole_optimizer_use_other_collectives(tmp_path, text):
    keys = (EXPERTS, "parallel.expert=2", "moe.dispatcher=allgather", "parallel.distributed_optimizer=false")
    names = dict(first_workers_step(tmp_path, text, *keys, "train.exact=false"))
    assert "c10d::allreduce_coalesced_" in names
    assert not {"c10d::alltoall_base_", "c10d::reduce_scatter_tensor_coalesced_"} & names.keys()
