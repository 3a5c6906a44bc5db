"""What speed rests on: compiled layers, overlapped communication, and a step that does not wait for its device."""

import gzip
import json
import subprocess
import sys
from collections import Counter

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support import assert_same_run, column, curve, results, run_job, run_plain_job, spec_file, tiercel
from tiercel.driver.launchers import local
from tiercel.errors import RunFailed
from tiercel.kernels import checks
from tiercel.kernels.convolution import convolution
from tiercel.training import fast_paths as compiling
from tiercel.training import worker

pytestmark = pytest.mark.slow

THOROUGH = pytest.mark.thorough
EXPERTS = ("moe.num_experts=4", "moe.layer_freq=2")


@pytest.fixture
def graphs(monkeypatch):
    """Traces both passes as a real build does, and leaves out only the code generation."""
    torch._dynamo.reset()
    counters.clear()
    monkeypatch.setattr(compiling, "_INDUCTOR", {"backend": (counter := CompileCounterWithBackend("aot_eager"))})
    return counter


@pytest.mark.parametrize(
    ("keys", "builds"),
    [
        (("precision=bf16", "model.recompute_granularity=full"), 3),  # the final norm is one more
        pytest.param(("precision.fp8=hybrid", "model.activations_checkpoint_recurrent=true"), 3, marks=THOROUGH),
        pytest.param((*EXPERTS, "moe.capacity_factor=1"), 6, marks=THOROUGH),
        (EXPERTS, 6),
        pytest.param(("model.block_pattern=[global_attention, attention]",), 3, marks=THOROUGH),
        pytest.param(("moe={num_experts: 4, shared_expert_size: 8, load_balancing: bias}",), 5, marks=THOROUGH),
    ],
)
def test_each_kind_of_block_is_one_graph_built_once_through_a_ramp(graphs, tmp_path, text, keys, builds):
    keys = (*keys, "model.num_layers=4")
    compiled = run_job(tmp_path / "compiled", text, *keys, "train.compile=true")
    assert (graphs.frame_count, dict(counters["graph_break"])) == (builds, {})
    assert_same_run(compiled, run_plain_job(tmp_path / "plain", text, *keys), 1e-2 if "precision" in keys[0] else 1e-4)


@THOROUGH
def test_compiled_layers_give_the_plain_run_and_resume_bit_for_bit(tmp_path, text):
    keys = ("model.num_layers=2", "model.block_pattern=[recurrent, attention]")
    compiled = run_job(tmp_path / "compiled", text, *keys, "train.compile=true")
    assert_same_run(compiled, run_plain_job(tmp_path / "plain", text, *keys), 1e-5)
    uncompiled = run_job(tmp_path / "uncompiled", text, *keys)
    assert column(compiled, "grad_norm") != column(uncompiled, "grad_norm"), "nothing was compiled"
    run_job(tmp_path / "resumed", text, *keys, "train.compile=true", stop_at=5)
    assert results(run_job(tmp_path / "resumed", text, *keys, "train.compile=true")) == results(compiled)


def test_no_import_on_another_thread_can_add_to_numpy_while_dynamo_walks_it():
    """Numba would add `ma` and `polynomial`."""
    script = """if True:
        import numpy
        from types import SimpleNamespace
        from tiercel.training.fast_paths import compile_layers
        compile_layers(SimpleNamespace(own_layers=dict, post_process=False))
        before = set(vars(numpy))
        import numba
        numba.njit(lambda: 0)()
        print(set(vars(numpy)) - before)
    """
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def _child_that_only_traces(*arguments):
    compiling._INDUCTOR = {"backend": "aot_eager"}
    local._child(*arguments)


def test_compiled_replicas_sum_their_gradients(tmp_path, text, monkeypatch):
    monkeypatch.setattr(local, "_child", _child_that_only_traces)
    keys = ("model.num_layers=1", "train.max_steps=3")
    compiled = run_job(tmp_path / "compiled", text, *keys, "workers.count=2", "train.compile=true")
    assert_same_run(compiled, run_plain_job(tmp_path / "plain", text, *keys), 1e-4)


@THOROUGH
@pytest.mark.parametrize(
    ("workers", "layout", "model", "tolerance"),
    [
        (4, "tensor: 2", (), 1e-4),
        (2, "tensor: 2, sequence: false", (), 1e-4),
        (3, "context: 3", (), 1e-4),
        (4, "pipeline: 2, interleave: 2", ("model.num_layers=4",), 1e-4),
        (2, "", ("precision=bf16", "model.recompute_granularity=full"), 1e-2),
        (2, "", ("precision.fp8=hybrid", "model.activations_checkpoint_recurrent=true"), 1e-2),
        (2, "expert: 2", (*EXPERTS, "moe.shared_expert_size=8"), 1e-4),
        (4, "tensor: 2, expert: 2", (*EXPERTS, "moe.capacity_factor=1", "optimizer.name=muon"), 1e-4),
    ],
)
def test_split_layers_compile_without_a_graph_break(tmp_path, text, workers, layout, model, tolerance):
    model = (*model, "batch.seq_length=48")
    keys = (*model, f"workers.count={workers}", f"parallel={{{layout}}}", "train.compile=true")
    command = ("train", spec_file(tmp_path, text, *keys), "--no-ray", "--run-dir", tmp_path / "run")
    run = tiercel(*command, env={"TORCH_LOGS": "graph_breaks"})
    assert (run.returncode, "Graph break" in run.stderr) == (0, False), run.stderr
    plain = run_plain_job(tmp_path / "plain", text, *model)
    assert_same_run(run_job(tmp_path / "run", text, *keys), plain, tolerance)


@THOROUGH
def test_a_missing_compiler_is_explained(tmp_path, text):
    command = ("train", spec_file(tmp_path, text, "train.compile=true"), "--no-ray", "--run-dir", tmp_path / "run")
    run = tiercel(*command, env={"CXX": "no-such-compiler", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)})
    assert (run.returncode, "train.compile: false" in run.stderr, "Traceback" in run.stderr) == (1, True, False)


class HostReads(TorchDispatchMode):
    """Counts the operations for which a GPU's host would have to wait."""

    WAITING = ("_local_scalar_dense", "nonzero", "masked_select", "equal", "is_nonzero", "_unique2", "bincount")

    def __init__(self):
        super().__init__()
        self.found = Counter()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if (name := operation.overloadpacket.__name__) in self.WAITING:
            self.found[name] += 1
        return operation(*args, **kwargs or {})


class HostCopies(TorchFunctionMode):
    """These are no operations on a CPU. The compiled CPU kernels, which read their arrays, are not seen here."""

    def __init__(self, found):
        super().__init__()
        self.found = found

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (torch.Tensor.tolist, torch.Tensor.cpu):
            self.found[function.__name__] += 1
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("keys", [("precision=bf16",), ("precision.fp8=hybrid",), EXPERTS], ids=str)
def test_only_dropless_experts_wait_for_the_device_in_each_micro_batch(tmp_path, text, keys):
    def waits(size):
        with HostReads() as reads, HostCopies(reads.found):
            batch = f"batch={{seq_length: 32, micro_batch_size: 1, global_batch_size: {size}}}"
            run_job(tmp_path / str(size), text, *keys, batch, "train={max_steps: 2, val_every: 0}")
        return reads.found

    assert (waits(2) == waits(5)) == (keys != EXPERTS)


def test_a_profile_shows_communication_beside_the_layers(tmp_path, text):
    run_job(tmp_path, text, "workers.count=2", "train.profile_steps=[3, 10]", "train.exact=false")
    names = [f"step-{step:08}-rank-{rank}.json.gz" for step in (3, 10) for rank in (0, 1)]
    assert sorted(file.name for file in (tmp_path / "profiles").iterdir()) == names
    events = json.loads(gzip.decompress((tmp_path / "profiles" / names[2]).read_bytes()))["traceEvents"]

    def times(name):
        return [event["ts"] for event in events if name in event["name"]]

    assert len(times("tiercel::rglru_backward")) == 4 * 2  # micro-batches, recurrent layers
    assert max(times("allgather_into_tensor_coalesced")) < min(times("tiercel::rglru")), "it gathered after the update"
    last_gradient = [e for e in events if "evaluate_function: torch::autograd::AccumulateGrad" in e["name"]]
    assert max(times("c10d::reduce_scatter")) < max(event["ts"] + event["dur"] for event in last_gradient)


def test_a_worker_with_triton_kernels_checks_them_before_its_first_step(tmp_path, text, monkeypatch):
    monkeypatch.setattr(worker, "uses_triton", lambda _: True)
    monkeypatch.setattr(checks, "convolution", lambda *x, positions: convolution(*x, positions + 1))
    with pytest.raises(RunFailed, match="the convolution kernel is off by"):
        run_job(tmp_path, text)
    assert not curve(tmp_path)
