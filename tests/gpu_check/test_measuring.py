"""What the check would run on a GPU, as far as that can be known without one."""

import gzip
import json

import pytest

from benchmarks.timed_job import first_steps, write_text
from gpu_check.shapes import dense_job, kernel_sizes, moe_job, resolved
from gpu_check.traces import summarize
from tests.support import ROOT, column
from tiercel import JobSpec
from tiercel.plan.memory import USABLE_SHARE, worker_memory
from tiercel.resolving.paths import read_document
from tiercel.resolving.validation import validate_spec
from tiercel.runs.folder import RunFolder
from tiercel.spec.presets import PRESETS

H100 = 79 * 2**30


def fits(document, tmp_path):
    validate_spec({**document, "data": {"sources": [str(write_text(tmp_path))]}})
    spec = resolved(document)
    return worker_memory(spec, spec.workers.count).total <= USABLE_SHARE * H100


def test_the_dense_job_is_the_whole_preset_and_fits(tmp_path):
    spec = resolved(document := dense_job(on_gpu=True))
    assert spec.model.model_dump().items() >= (PRESETS["griffin-1.3b"] | {"vocab_size": 49_152}).items()
    assert (spec.moe, spec.precision.fp8, spec.train.compile) == (None, None, True)
    assert fits(document, tmp_path)


def test_the_dense_job_has_its_examples_shapes_in_both_precisions():
    written = JobSpec.parse(read_document(ROOT / "examples" / "griffin-1.3b.yaml"))
    bf16, fp8 = (resolved(dense_job(on_gpu=True, fp8=fp8)) for fp8 in (False, True))
    assert (bf16.batch.seq_length, bf16.batch.micro_batch_size) == (2048, written.batch.micro_batch_size)
    assert bf16.model == written.model.model_copy(update={"vocab_size": 49_152})
    assert (fp8.model, fp8.batch, fp8.precision.fp8, fp8.train.compile) == (bf16.model, bf16.batch, "hybrid", True)


@pytest.mark.parametrize(("gpus", "workers"), [(1, 1), (3, 2), (8, 8)])
def test_the_moe_job_fits_and_says_what_it_leaves_out(tmp_path, gpus, workers):
    document, differences = moe_job(gpus, H100)
    spec = resolved(document)
    assert fits(document, tmp_path)
    assert (spec.workers.count, spec.parallel.expert) == (workers, workers)
    rows_here = spec.moe.capacity(8192, 1.25) * spec.moe.num_experts  # as many arrive as are sent
    assert (rows_here, spec.model.num_layers >= 15) == (16 * 1280, True)
    assert (f"{spec.model.num_layers} of the example's 24 layers" in differences) == (spec.model.num_layers < 24)
    in_bf16 = resolved(moe_job(gpus, H100, fp8=False)[0])
    assert (in_bf16.model, in_bf16.moe, in_bf16.precision.fp8) == (spec.model, spec.moe, None)
    assert ("no all-to-all" in differences) == (gpus == 1)


def test_kernels_are_checked_at_both_head_sizes_and_with_both_kinds_of_experts():
    griffin, gemma = kernel_sizes(on_gpu=True).values()
    assert (griffin.head_size, gemma.head_size, gemma.vocabulary, griffin.time) == (128, 256, 256_000, 4096)
    assert (set(griffin.expert_rows), 0 in gemma.expert_rows) == ({1280}, True)


def test_the_summary_of_a_trace(tmp_path):
    spans = [("kernel", "a", 0, 2), ("kernel", "b", 1, 2), ("gpu_memcpy", "a", 8, 2), ("cpu_op", "c", 0, 50)]
    spans += [("cuda_runtime", "cudaLaunchKernel", 0, ms) for ms in (1, 1, 5)]
    spans += [("cuda_runtime", "cudaStreamSynchronize", 30, 20)]
    events = [{"cat": cat, "name": name, "ts": 1e3 * at, "dur": 1e3 * ms} for cat, name, at, ms in spans]
    (trace := tmp_path / "trace.gz").write_bytes(gzip.compress(json.dumps({"traceEvents": events}).encode()))
    found = summarize(trace, on_gpu=True)
    assert (found["step_ms"], found["busy_ms"], found["calls"]) == (10, 5, 3)
    assert found["host_ms"] == 50 - 20 - 4
    assert found["longest"] == ["4.0 ms in 2 calls: a", "2.0 ms in 1 calls: b"]
    trace.write_bytes(gzip.compress(json.dumps({"traceEvents": events[3:]}).encode()))
    with pytest.raises(RuntimeError, match="holds no kernel"):
        summarize(trace, on_gpu=True)


@pytest.mark.thorough
@pytest.mark.slow
def test_a_timed_job_writes_no_checkpoint(tmp_path):
    assert column(first_steps(dense_job(on_gpu=False), 3, tmp_path), "step") == [1, 2, 3]
    assert not RunFolder(tmp_path).checkpoint_steps()
