"""The counts are right where arithmetic can tell, and counting leaves the process as it was."""

import os
import re
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
import triton

from benchmarks import device_counts
from benchmarks.step_counts.ledger import Entry
from benchmarks.step_counts.watch import watching
from null_driver.lone_rank import DEVICE, lone_rank
from tests.cuda.jobs import GRIFFIN, MICRO_BATCHES, MOE_FP8, assert_only_known_waits, names, run, spec_of
from tests.support import ROOT

PAGE = ROOT / "docs" / "null-driver.md"


def total(entries, **wanted):
    return sum(entry.bytes for entry in entries if wanted.items() <= entry._asdict().items())


def test_an_operator_counts_what_it_reads_and_writes():
    with lone_rank(0, 8), watching() as ledger:
        x, row = torch.empty(8, 16, device=DEVICE), torch.empty(16, dtype=torch.bfloat16, device=DEVICE)
        assert (x.T @ x.view(8, 16)).shape == (16, 16)
        assert x.add_(row.expand(8, 16)) is x
        x.copy_(row)
        dist.reduce_scatter_tensor(x[0], x.flatten())
    expected = [
        ("matmul", "mm", 512 + 512 + 1024),
        ("other", "add_.Tensor", 512 + 32 + 512),
        ("other", "copy_", 32 + 512),
        ("collective", "reduce_scatter_base", 512),
    ]
    assert [(entry.kind, entry.name, entry.bytes) for entry in ledger.entries] == expected


def test_a_steps_bytes_follow_from_the_models_sizes():
    held, spec = [], spec_of(*GRIFFIN)
    step = run(spec, prepare=lambda griffin: held.extend(griffin.parameters())).step
    size = sum(map(torch.numel, held))
    # Each parameter's gradient is exchanged in fp32 and its value in bf16. No bucket of this model is padded.
    assert total(step, name="reduce_scatter_tensor_coalesced") == 4 * size
    assert total(step, name="allgather_into_tensor_coalesced") == 2 * size
    # A projection's gradient is added by its own product, and the embedding's by the head and the look-up.
    embedding = spec.model.vocabulary * spec.model.hidden_size
    copied = sum(weight.numel() for weight in held if weight.traits.role != "projection") - embedding
    assert total(step, part="Gradient accumulation", name="add_.Tensor") == MICRO_BATCHES * (2 + 4 + 4) * copied
    # An MLP has three projections, each with three products. The down projection also reads a bias, and each wgrad
    # reads and writes the gradient in fp32. Of the gate and up projections, the second reads the dgrad so far.
    tokens, width, inner = 2 * 4096, 2048, 6144
    one_mlp = 9 * (tokens * width + tokens * inner) + 3 * 6 * width * inner + width + tokens * width
    assert total(step, part="MLPs", kind="matmul") == 2 * one_mlp * spec.model.num_layers * MICRO_BATCHES
    assert not total(step, part="MLPs", name="add.Tensor")
    assert total(step, name="index_put_") == MICRO_BATCHES * tokens * (8 + 3 * 4 * width)


def test_exact_sends_each_micro_batchs_gradient_and_adds_no_host_device_sync():
    held, spec = [], spec_of(*GRIFFIN, "train.exact=true")
    found = run(spec, prepare=lambda griffin: held.extend(griffin.parameters()))
    assert_only_known_waits(found, spec)
    assert not names(found.step, "collective")["reduce_scatter_tensor_coalesced"]
    # The tied embedding goes twice. At the end, each sum goes to the owner of its ZeRO shard, unless that is this rank.
    size, embedding = sum(map(torch.numel, held)), spec.model.vocabulary * spec.model.hidden_size
    handover = total(found.step, name="alltoall_base") - MICRO_BATCHES * 4 * (size + embedding)
    assert 0 < handover <= 1.01 * 4 * size / spec.workers.fewest


@pytest.mark.parametrize(
    ("job", "rank"),
    [(MOE_FP8, 0), ((*GRIFFIN, "parallel={pipeline: 2, tensor: 2}"), 7), ((*GRIFFIN, "parallel.context=2"), 1)],
)
def test_exact_adds_no_host_device_sync_on_other_layouts(job, rank):
    spec = spec_of(*job, "train.exact=true")
    assert_only_known_waits(run(spec, rank=rank), spec, rank)


def test_both_passes_of_an_fp8_product_belong_to_its_layer():
    step = run(spec_of(*MOE_FP8, "model.num_layers=1")).step
    parts = [entry.part for entry in step if entry.name == "_scaled_mm.out"]
    assert set(parts) == {"Recurrent blocks", "Experts"}
    assert parts.count("Experts") == MICRO_BATCHES * 2 * 3 * 3  # experts here, projections, matmuls


@pytest.mark.parametrize(("recipe", "passes"), [("delayed", 1), ("tensorwise", 2)])
def test_fp8_quantises_each_weight_once_a_step_and_each_input_once(recipe, passes):
    """Outside a compiled layer, tensorwise scaling has to read a tensor for its amax first."""
    step = run(spec_of(*MOE_FP8, f"precision.fp8_recipe={recipe}")).step
    weights, inputs, gradients = (
        2 * 3 + 4 + 3 * 3,
        3 * 2 + 3 * 2 * 2,
        2 * 3 + 4 + 3 * 3 * 2,
    )  # experts have two portions
    casts, launched = weights + MICRO_BATCHES * (inputs + gradients), names(step, "triton")
    assert (launched["fp8.cast_kernel"], launched["fp8.amax_kernel"]) == (casts, casts * (passes - 1))
    others = [entry for entry in step if entry.part == "FP8 casts and transposes" and entry.kind != "triton"]
    assert total(others) == 4 * casts  # a scalar is zeroed for each


def test_the_engines_experts_multiply_only_in_the_engine():
    step = run(spec_of("moe-fp8.yaml", "precision.fp8_backend=transformer_engine", "model.num_layers=1")).step
    assert not [
        entry for entry in step if entry.part == "Experts" and (entry.kind == "matmul" or entry.name == "stack")
    ]


@pytest.mark.parametrize(("job", "expected"), [(GRIFFIN, 2), (MOE_FP8, 5)])
def test_a_rank_of_64_needs_few_communicators(job, expected):
    assert run(spec_of(*job, "model.num_layers=1", "workers.count=64")).communicators == expected


def test_an_odd_vocabulary_is_multiplied_in_aligned_rows():
    step = run(spec_of(*GRIFFIN, "model.num_layers=1", "model.vocab_size=50257")).step
    assert total(step, name="cross_entropy.measure_kernel") == MICRO_BATCHES * 8192 * (2 * 50_304 + 8 + 3 * 4)


def test_nothing_outlasts_a_run_even_if_it_fails():
    def state():
        modes = torch._C._len_torch_dispatch_stack()
        patched = dist.all_gather_object, triton.JITFunction.run
        return patched, modes, dict(os.environ), dist.is_initialized()

    spec = spec_of(*GRIFFIN, "model.num_layers=1")
    run(spec, rank=3)
    before = state()
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        run(spec, rank=3, prepare=lambda _: dist.all_reduce(torch.zeros(1)))
    assert state() == before
    assert before[1::2] == (0, False)


def test_the_tables_sum_launches_and_bytes():
    step = [
        *[Entry("matmul", "mm", "MLPs", 10**9)] * 2,
        Entry("other", "add", "Norms", 3 * 10**9),
        Entry("collective", "allreduce", "Optimizer", 4 * 10**9),
        Entry("sync", "step_record", "The rest", 0),
    ]
    rows = device_counts.comparison({"both": step, "one": step[:1]}).splitlines()
    assert [row for row in rows if row and "---" not in row and "both" not in row] == [
        "| **All** | 3 / 5.0 | 1 / 1.0 |",
        "| Matmuls | 2 / 2.0 | 1 / 1.0 |",
        "| Other operators | 1 / 3.0 |  |",
        "| Norms | 1 / 3.0 |  |",
        "| MLPs | 2 / 2.0 | 1 / 1.0 |",
        "| `allreduce` | 1 / 4.0 |  |",
        "| `step_record` | 1 |  |",
    ]
    heaviest = device_counts.heaviest_operators(step).splitlines()[2:]
    assert heaviest == ["| Norms | `add` | 1 | 3.0 |", "| MLPs | `mm` | 2 | 2.0 |"]


@pytest.mark.thorough
def test_the_command_goes_into_a_job_with_neither_ray_nor_the_server():
    script = (
        "import runpy, sys; sys.modules.update(dict.fromkeys(['ray', 'fastapi', 'sqlalchemy', 'tiercel_service']));"
        "runpy.run_module('benchmarks.device_counts', run_name='__main__')"
    )
    command = [sys.executable, "-c", script, "examples/moe-fp8.yaml", "model.num_layers=1", "--micro-batches", "3"]
    command += ["--rank", "1", "precision.fp8_backend=torch", "model.vocab_size=49152"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    complaints = [line for line in done.stderr.splitlines() if "upgrading Triton" not in line]  # fla's, on import
    assert (done.returncode, complaints) == (0, [])
    assert "| `ShardedOptimizer._gradient_norm` | 1 |  |" in done.stdout
    assert (
        "| `alltoall_base` | 36 / " in done.stdout
    )  # tokens and weights out, results back, and their gradients, twice


@pytest.mark.thorough
def test_the_manuals_command():
    command = re.search(r"python -m null_driver (python .* --rank [^`]*)`", PAGE.read_text())[1]
    assert "| `send` |" in subprocess.check_output(command.split(), cwd=ROOT, text=True)


@pytest.mark.thorough
def test_the_manual_has_the_current_counts():
    assert device_counts.real_models() in PAGE.read_text()
