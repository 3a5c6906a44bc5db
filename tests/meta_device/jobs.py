"""The examples' jobs at their real widths and a few layers, and the waits that each is allowed."""

from collections import Counter

from benchmarks.meta_device.job import EXAMPLES, job_spec, run_on_meta
from tiercel.spec.layout import stage_layers

GEMMA = ("recurrentgemma-2b.yaml",)
GRIFFIN = (*GEMMA, "model.preset=griffin-1.3b")
MOE_FP8 = ("moe-fp8.yaml",)
MOE = (*MOE_FP8, "precision=bf16-mixed")
DROPLESS = (*MOE, "moe.capacity_factor=null")
MICRO_BATCHES = 2


def spec_of(file, *overrides):
    return job_spec(EXAMPLES / file, ["model.num_layers=3", *overrides])


def run(spec, **options):
    return run_on_meta(spec, micro_batches=MICRO_BATCHES, **options)


def names(entries, *kinds):
    return Counter(entry.name for entry in entries if entry.kind in kinds)


def _stage(spec, rank):
    return rank * spec.parallel.pipeline // spec.workers.fewest


def _dropless_waits(spec, rank, passes):
    """A layer's sizes follow its routing, so the host has to read them."""
    own = stage_layers(spec.model.num_layers, spec.parallel.pipeline, _stage(spec, rank))
    expert_ranks, slices = spec.parallel.expert_sizes(spec.moe)
    if spec.moe.dispatcher == "allgather":
        each = {"MoEAllGatherTokenDispatcher.dispatch_postprocess": 2, "permute": 1}
    else:
        each = {
            "AllToAllDispatcher._maybe_dtoh_and_synchronize": 4 if expert_ranks * slices > 1 else 1,
            "permute": 2,
            "sort_chunks_by_idxs": 3 if spec.moe.num_experts > expert_ranks else 0,
        }
    calls = passes * len(set(own) & set(spec.moe.layers(spec.model)))
    return Counter({name: count * calls for name, count in each.items()})


def assert_only_known_waits(found, spec, rank=0):
    """Only experts that are not padded wait in a micro-batch. Every other wait comes after the step's last."""
    step = Counter({"ShardedOptimizer._gradient_norm": 1, "step_record": 1})
    # Lightning sends its SIGTERM flag to the device, broadcasts it and reads it.
    step["_TrainingEpochLoop._broadcast_sigterm_tensor"] = 2 * (spec.workers.fewest > 1)
    validation = Counter()  # up to the loss, which the job then reads
    if spec.moe:
        step["RoutingTally.finish"] = validation["RoutingTally.finish"] = 1
        validation += _dropless_waits(spec, rank, 1)
        if not spec.moe.pads:
            step += _dropless_waits(spec, rank, MICRO_BATCHES * (2 if spec.model.recompute_granularity else 1))
    # The history of delayed scaling moves to the device once.
    once = Counter({"TorchFp8.end_step": 2 * bool(spec.precision.fp8 and spec.precision.fp8_recipe == "delayed")})

    for part, known in {"step": step, "first_step": step + once, "validation": validation}.items():
        waits = names(getattr(found, part), "wait")
        assert waits == known, f"{part}: new waits {dict(waits - known)}; gone {dict(known - waits)}"
