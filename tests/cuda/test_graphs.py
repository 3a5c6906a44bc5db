"""The layers' captures keep CUDA's rules, and leave the host little to launch. Their values are tested on CPUs."""

import subprocess
import sys

import pytest
import torch

from null_driver import calls
from tests.cuda.jobs import DROPLESS, GRIFFIN, MICRO_BATCHES, MOE, MOE_FP8, assert_only_known_waits, run, spec_of
from tests.support import ROOT

ENGINE = ("moe-fp8.yaml", "precision.fp8_backend=transformer_engine")
LAYERS = 3


def case(name, job, *, thorough=False):
    return pytest.param(job, id=name, marks=[pytest.mark.thorough] * thorough)


def parts_with_matmuls(found):
    return {entry.part for entry in found.step if entry.kind == "matmul"}


def logged(tmp_path, spec, **options):
    calls.log_to(tmp_path / "calls")
    found = run(spec, **options)
    calls.log_to(None)
    return found, calls.read_log(tmp_path / "calls")


@pytest.mark.parametrize(
    "job",
    [
        case("padded", MOE),
        case("FP8 through torch", (*MOE_FP8, "precision.fp8_recipe=delayed")),
        case("FP8 through the Engine", ENGINE),
        case("many experts", (*MOE_FP8, "moe.num_experts=64", "moe.ffn_hidden_size=512")),
        case("tensor and context", (*MOE, "parallel={tensor: 2, context: 2, expert: 4}")),
        case(
            "exact, biased, shared", (*MOE, "train.exact=true", "moe.load_balancing=bias", "moe.shared_expert_size=256")
        ),
        case("hybrid", (*MOE, "model.preset=hybrid-1.3b", "model.block_pattern=[gated_delta, global_attention]")),
        case("blockwise", (*ENGINE, "precision.fp8_recipe=blockwise"), thorough=True),
        case("fp32", (*GRIFFIN, "precision=32"), thorough=True),
        case("autocast", (*MOE, "precision={mode: 16-mixed, autocast_enabled: true}"), thorough=True),
    ],
)
def test_a_layer_is_two_launches(tmp_path, job):
    found, log = logged(tmp_path, spec := spec_of(*job), cuda_graphs=True)
    assert_only_known_waits(found, spec)
    assert log.launches.count("graph") == 2 * LAYERS * (3 + MICRO_BATCHES)  # the capture and its check replay too
    assert parts_with_matmuls(found) == {"Head and loss"}
    launches = [entry for entry in found.step if entry.kind != "collective"]
    assert len(launches) < 500  # of which the optimizer, the loss, the positions and the metrics have most


def test_graphs_make_the_collectives_of_eager_execution(tmp_path):
    def last_step(**options):
        collectives = logged(tmp_path, spec_of(*MOE), **options)[1].collectives
        return [call[1:] for call in collectives[-200:]]

    assert last_step(cuda_graphs=True) == last_step()


def test_dropless_experts_run_after_a_graph():
    found = run(spec := spec_of(*DROPLESS), cuda_graphs=True)
    assert_only_known_waits(found, spec)
    assert parts_with_matmuls(found) == {"Experts", "Head and loss"}


def wait_for_the_device(x):
    x.sum().item()


def copy_from_the_host(x):
    x.copy_(torch.ones(len(x)), non_blocking=True)


def leave_another_stream_running(x):
    (other := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(other):
        x.add_(1)


def involve_the_default_stream(x):
    torch.cuda.default_stream().wait_stream(torch.cuda.current_stream())


@pytest.mark.thorough
@pytest.mark.parametrize(
    "fault", [wait_for_the_device, copy_from_the_host, leave_another_stream_running, involve_the_default_stream]
)
def test_the_null_driver_refuses_a_capture_that_cuda_would(fault):
    """A failed capture leaves torch unusable, so each has a process of its own."""
    script = (
        f"import torch; from {__name__} import {fault.__name__} as fault; x = torch.ones(4, device='cuda')\n"
        "with torch.cuda.graph(torch.cuda.CUDAGraph()): fault(x)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=ROOT)
    assert done.returncode
    assert "the capture is invalid" in done.stderr or "Cannot copy between CPU and CUDA" in done.stderr
