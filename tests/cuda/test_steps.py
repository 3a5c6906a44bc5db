"""A GPU's branches of training and validation run, keep every tensor on the device, and wait only where they must."""

from importlib import import_module

import pytest

from benchmarks.step_counts.watch import watching
from null_driver.lone_rank import DEVICE
from tests.cuda.jobs import (
    DROPLESS,
    GEMMA,
    GRIFFIN,
    MICRO_BATCHES,
    MOE,
    MOE_FP8,
    assert_only_known_waits,
    names,
    run,
    spec_of,
)
from tests.support import ROOT
from tiercel.training.kernel_check import checks_for

PACKAGE = ROOT / "workers" / "tiercel"
AUTOCAST = "precision={mode: bf16-mixed, autocast_enabled: true, params_dtype: float32}"
FP8 = "precision={fp8: hybrid, fp8_recipe: delayed, fp8_backend: torch}"
FULL = "model.recompute_granularity=full"
THREE_STAGES = ("parallel.pipeline=3", "workers.count=24")
ONE_GPU = ("workers.count=1", "parallel.expert=1", "moe.num_experts=4")
MANY = ("moe.num_experts=64", "moe.ffn_hidden_size=512")
EFFICIENT_ATTENTION = "_scaled_dot_product_efficient_attention"


def case(name, job, *shows, rank=0, thorough=False):
    """`shows` are operators, kernels and collectives by which to know that the case took its branches."""
    return pytest.param(job, rank, set(shows), id=name, marks=[pytest.mark.thorough] * thorough)


CASES = [
    case("griffin-1.3b", GRIFFIN, "addmm.dtype_out", "_foreach_norm.Scalar", "_foreach_mul_.Scalar", "_fused_adamw_"),
    case("recurrentgemma-2b", GEMMA, "reduce_scatter_tensor_coalesced", "allgather_into_tensor_coalesced"),
    case("one GPU", (*GRIFFIN, "workers.count=1"), "attention.key_kernel"),
    case("global attention", (*GRIFFIN, "model.block_pattern=[global_attention]"), "attention.key_kernel"),
    # With more workers, Muon asks the others what they hold.
    case("Muon", (*MOE_FP8, "optimizer.name=muon", *ONE_GPU), "_fused_adamw_"),
    case("biased routers", (*MOE, "moe.load_balancing=bias", "moe.shared_expert_size=1024"), "sign"),
    case("fp32", (*GEMMA, "precision=32"), f"{EFFICIENT_ATTENTION}_backward", "addmm.out"),
    case("fp16", (*GEMMA, "precision=16-mixed"), "attention.key_kernel", "addmm.dtype_out"),
    case("autocast", (*GEMMA, AUTOCAST), "_scaled_dot_product_cudnn_attention"),
    case("autocast, half weights", (*GRIFFIN, "precision={mode: 16-mixed, autocast_enabled: true}"), "addmm.dtype_out"),
    case("FP8, delayed", (*GRIFFIN, FP8), "_scaled_mm.out", "fp8.note_kernel"),
    case(
        "FP8, half weight gradients",
        (*GRIFFIN, "precision={fp8: e4m3, fp8_wgrad: false, fp8_backend: torch}"),
        "_scaled_mm.out",
    ),
    case("whole optimizer", (*GRIFFIN, "parallel.distributed_optimizer=false"), "allreduce_coalesced"),
    case("tensor", (*GEMMA, "parallel={tensor: 2, sequence: false}"), "allreduce", "allgather_base", rank=1),
    case("sequence", (*GRIFFIN, "parallel.tensor=4"), "reduce_scatter_base", "allgather_base"),
    case("first stage", (*GRIFFIN, *THREE_STAGES), "send", "recv", "embedding"),
    case("middle stage", (*GRIFFIN, *THREE_STAGES), "send", "recv", rank=9),
    case("last stage", (*GRIFFIN, *THREE_STAGES), "send", "recv", "cross_entropy.measure_kernel", rank=23),
    case("interleaved", (*GRIFFIN, "model.num_layers=6", "parallel={pipeline: 2, interleave: 2}"), "send", "recv"),
    case("context", (*GEMMA, "parallel.context=4"), "alltoall_base", "allgather_base", rank=2),
    case("recomputed layers", (*GEMMA, FULL), "attention.key_kernel"),
    case("recomputed recurrence", (*GRIFFIN, "model.activations_checkpoint_recurrent=true"), "rglru.backward_kernel"),
    case("moe-fp8", MOE_FP8, "_scaled_mm.out", "alltoall_base"),
    case("padded experts", MOE, "bmm", "alltoall_base"),
    case("dropless experts", DROPLESS, "mm", "alltoall_base"),
    case("many dropless experts", (*DROPLESS, *MANY), "_grouped_mm", "alltoall_base"),
    case("many FP8 experts", (*MOE_FP8, *MANY), "_scaled_grouped_mm_v2", "_scaled_mm.out"),
    case("all-gather dispatcher", (*DROPLESS, "moe.dispatcher=allgather"), "_grouped_mm", "reduce_scatter_base"),
    case("sliced experts", (*MOE, "parallel={tensor: 2, expert: 4}"), "cumsum", "alltoall_base", rank=3),
    case("dropless, fp16", (*DROPLESS, "precision=16-mixed", "parallel.distributed_optimizer=false"), "mm.out"),
    case("dropless, autocast, recomputed", (*DROPLESS, AUTOCAST, FULL), "alltoall_base"),
    case(
        "everything at once",
        (
            *MOE_FP8,
            FP8,
            FULL,
            "parallel={tensor: 2, pipeline: 2, expert: 4}",
            "workers.count=32",
            "model.vocab_size=999",
        ),
        *("_scaled_mm.out", "alltoall_base", "recv"),
        rank=21,
    ),
    *(
        case(name, job, shows, rank=rank, thorough=True)
        for name, job, shows, rank in [
            ("experts in context", (*MOE, "parallel={context: 8, expert: 8}"), "cumsum", 7),
            (
                "a whole Hawk",
                (*GEMMA, "model={preset: hawk-7b}", "batch.micro_batch_size=1", "workers.count=64"),
                "rglru.backward_kernel",
                0,
            ),
            ("uneven vocabulary", (*GRIFFIN, "model.vocab_size=50257", "parallel.tensor=8"), "addmm.dtype_out", 7),
            ("bf16 gradients", (*GRIFFIN, "precision={mode: bf16, grad_reduce_in_fp32: false}"), "_fused_adamw_", 0),
            ("fp32 between stages", (*GEMMA, *THREE_STAGES, "precision={mode: bf16, pipeline_dtype: 32}"), "recv", 9),
            ("fp32, whole optimizer", (*MOE, "precision=32", "parallel.distributed_optimizer=false"), "bmm", 0),
            ("dropless FP8", (*MOE_FP8, "moe.capacity_factor=null"), "_scaled_mm.out", 0),
            ("a capacity, not padded", (*MOE, *MANY, "moe.pad_to_capacity=false"), "_grouped_mm", 0),
            ("every expert here", (*DROPLESS, "parallel.expert=1"), "_grouped_mm", 0),
            ("one expert here", (*DROPLESS, "parallel.expert=16", "workers.count=16"), "bmm", 5),
            ("dropless, sliced", (*DROPLESS, *MANY, "parallel={tensor: 2, expert: 4}"), "_grouped_mm", 1),
            ("whole experts", (*MOE, "parallel={tensor: 2, expert: 4}", "moe.tp_extend_ep=true"), "bmm", 1),
            ("Sinkhorn", (*DROPLESS, "moe.load_balancing=sinkhorn", "parallel={tensor: 2, expert: 2}"), "mv", 0),
            ("top-1", (*MOE, "moe.router_topk=1", "moe.load_balancing=seq_aux_loss", "moe.layer_freq=2"), "bmm", 0),
            ("a stage of no experts", (*MOE, *THREE_STAGES, "moe.layer_freq=2"), "recv", 9),
        ]
    ),
]


@pytest.mark.parametrize(("job", "rank", "shows"), CASES)
def test_a_job_stays_on_the_device_and_waits_only_where_it_must(job, rank, shows):
    found = run(spec := spec_of(*job), rank=rank)
    assert_only_known_waits(found, spec, rank)
    assert not shows - {entry.name for entry in found.step}


def test_under_autocast_a_weights_gradient_is_multiplied_in_half_precision():
    products = names(run(spec_of(*GEMMA, AUTOCAST)).step, "matmul")
    assert (products["addmm.dtype_out"] > 0, products["addmm.out"]) == (True, 0)


def test_every_triton_kernel_is_launched():
    files = (PACKAGE / "kernels" / "on_gpu").glob("[a-z]*.py")
    modules = {file.stem: import_module(f"tiercel.kernels.on_gpu.{file.stem}") for file in files}
    kernels = {
        f"{stem}.{name}" for stem, module in modules.items() for name in vars(module) if name.endswith("_kernel")
    }
    jobs = ((*GRIFFIN, FP8), MOE_FP8, (*GRIFFIN, "train.exact=true"))
    assert {name for keys in jobs for name in names(run(spec_of(*keys)).step, "triton")} == kernels


def test_recomputation_runs_the_forward_pass_again():
    launched = names(run(spec_of(*GRIFFIN, FULL)).step, "triton")
    assert (launched["attention.forward_kernel"], launched["attention.key_kernel"]) == (
        2 * MICRO_BATCHES,
        MICRO_BATCHES,
    )


@pytest.mark.parametrize(
    ("job", "rank"),
    [
        ((*GEMMA, "model.vocab_size=50257", "parallel={tensor: 2, context: 2}"), 3),
        pytest.param(
            (*GRIFFIN, "batch.micro_batch_size=1", "batch.seq_length=1000", FP8), 0, marks=pytest.mark.thorough
        ),
        pytest.param(MOE_FP8, 0, marks=pytest.mark.thorough),
    ],
)
def test_the_start_up_check_runs_the_builds_that_the_job_runs(job, rank):
    trained = run(spec := spec_of(*job), rank=rank).builds
    with watching() as ledger:
        for _, measure in checks_for(DEVICE, spec, rank):
            measure()
    assert not trained - ledger.builds


@pytest.mark.parametrize(("job", "has_backward"), [(MOE, False), (DROPLESS, True)])
def test_the_start_up_check_differentiates_a_grouped_matmul_only_if_the_job_does(job, has_backward):
    with watching() as ledger:
        for _, measure in checks_for(DEVICE, spec_of(*job), 0):
            measure()
    assert names(ledger.entries, "matmul")["_grouped_mm"] == (3 if has_backward else 1)
