"""Time, cost and layouts."""

import json
import random
import shlex
from functools import partial

import pytest

from tests.support import ROOT, document, run_job, spec_file, tiercel_here
from tiercel import JobSpec
from tiercel.errors import InputError, SpecError
from tiercel.plan.forecast import PlanOptions
from tiercel.plan.hardware import GPUS
from tiercel.plan.layouts import as_arguments
from tiercel.plan.measured import read_measurements
from tiercel.plan.plan import make_plan
from tiercel.plan.time_left import SpeedAverage, StepCosts
from tiercel.ray_cluster.capacity import Capacity

LARGE = ("model={preset: griffin-7b, vocab_size: null}", "batch={seq_length: 4096, global_batch_size: 512}")


def plan(source, *overrides, capacity=None, **options):
    return make_plan(JobSpec.parse(document(source, *overrides)), capacity, None, PlanOptions(**options))


def random_keys(chance):
    micro, heads = chance.choice([1, 2, 3, 8, 32]), chance.choice([6, 8, 10, 16, 32])
    return [
        f"model={{num_layers: {chance.choice([6, 13, 24, 48])}, num_attention_heads: {heads}, "
        f"hidden_size: {heads * chance.choice([64, 128, 256])}, vocab_size: {chance.choice([257, 50257, 256000])}}}",
        f"batch={{seq_length: {chance.choice([1000, 4096, 32768])}, micro_batch_size: {micro}, "
        f"global_batch_size: {64 * micro}, rampup_batch_size: {chance.choice(['null', [micro, micro, 9999]])}}}",
        f"workers={{count: {chance.choice([2, 4, 6, 8, [2, 16]])}, accelerator: {chance.choice(['auto', 'gpu'])}}}",
        "train.max_steps=1000",
        *chance.sample(
            [
                "moe={num_experts: 6}",
                "moe={num_experts: 16, capacity_factor: 1.25, tp_extend_ep: true}",
                "precision={mode: bf16, fp8: hybrid, fp8_backend: torch}",
                "parallel={pipeline: 2, interleave: 2}",
                "parallel={tensor: 2, sequence: false}",
                "model.activations_checkpoint_recurrent=true",
                "optimizer.name=muon",
                "phases=[{until_step: 900}, {batch: {seq_length: 65536, micro_batch_size: 1}, parallel: {context: 2}}]",
            ],
            2,
        ),
    ]


@pytest.mark.slow
def test_every_suggestion_is_accepted_and_fits_as_typed(text):
    checked = fixed = 0
    for chance in map(random.Random, range(60)):
        keys, gpu = random_keys(chance), chance.choice(list(GPUS))
        nodes = [{"CPU": 64, "GPU": 8, "gpu_memory": 40 * 2**30}] * chance.choice([1, 2, 8])
        try:
            asked = plan(text, *keys, gpu=gpu, gpus=(gpus := chance.choice([8, 24, 64])))
        except SpecError:
            continue
        for layout in asked.layouts:
            again = plan(text, *keys, *shlex.split(layout.arguments)[1::2], gpu=gpu)
            assert (again.cluster.fits, again.memory.total, again.forecast) == (True, layout.memory, layout.forecast)
            assert layout.forecast.worker_hours[0] == pytest.approx(gpus * layout.forecast.seconds[0] / 3600)
            checked += 1
        if fix := plan(text, *keys, capacity=Capacity(nodes, nodes)).cluster.overrides:
            typed = shlex.split(as_arguments(fix))[1::2]
            assert plan(text, *keys, *typed, capacity=Capacity(nodes, nodes)).cluster.fits
            fixed += 1
    assert (checked > 100, fixed > 10) == (True, True)


def test_time_and_cost_follow_the_hardware_and_stay_below_its_peak(text):
    slow, fast = (plan(text, *LARGE, "workers={count: 64}", gpu=gpu, price=2) for gpu in ("a100", "h100"))
    best = fast.layouts[0].forecast
    assert 0.3 < fast.flops / (64 * GPUS["h100"].half_flops * best.estimate) < 0.65
    assert 2 < slow.layouts[0].forecast.estimate / best.estimate < 3.2
    assert best.cost == pytest.approx([2 * 64 * seconds / 3600 for seconds in best.seconds])
    assert "Nothing has been measured" in " ".join(fast.assumptions)
    for options in ({"gpus": 8}, {"price": 1}):
        with pytest.raises(InputError, match=f"^{next(iter(options))}: "):
            plan(text, **options)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        (("parallel.pipeline=32", "batch.global_batch_size=4"), "32 stages idle 97% of the time"),
        (("parallel.tensor=16",), "tensor groups reach across nodes of 8"),
        (("parallel={tensor: 4, expert: 4}", "moe.num_experts=4"), "expert groups reach across nodes of 8"),
        (("model.vocab_size=256000",), "model.vocab_size is 256,000, and the tokenizer has 257"),
    ],
)
def test_wasteful_specs_are_warned_of(text, keys, words):
    sound, wasteful = (" ".join(plan(text, *LARGE, "workers.count=32", *k, gpu="h100").warnings) for k in ((), keys))
    assert words in wasteful
    assert not [each for each in ("stages idle", "across nodes", "vocab_size") if each in sound]


def test_fp8_is_planned_for_the_named_gpu_and_not_for_this_machine():
    plan = partial(tiercel_here, "plan", ROOT / "examples" / "moe-fp8.yaml", "--set", "data={sources: [to-come]}")
    assert "through transformer_engine" in plan("--gpu", "b200", "--set", "precision.fp8_recipe=mxfp8").stdout
    assert "The a100 has no FP8" in "".join(plan("--gpu", "a100").output.splitlines())


def test_a_plan_needs_no_corpus_and_a_job_does(tmp_path):
    sources = f"data.sources=[{tmp_path}/web, {tmp_path}/code/*.jsonl]"
    run = tiercel_here(
        "plan",
        ROOT / "examples" / "recurrentgemma-2b.yaml",
        "--set",
        sources,
        "--gpu",
        "H100",
        "--gpus",
        16,
        "--price",
        2,
    )
    for words in ("web does not exist yet", "on the h100, as an estimate", "cost ", "fastest first"):
        assert words in run.stdout
    with pytest.raises(SpecError, match="does not exist"):
        tiercel_here("train", spec_file(tmp_path, tmp_path / "web"), "--run-dir", tmp_path / "run")


@pytest.mark.slow
def test_a_measured_job_gives_its_own_time_back(tmp_path, text):
    steady = ("batch.rampup_batch_size=null", "train.max_steps=7")
    seconds = sorted(512 / record["tokens_per_second"] for record in run_job(tmp_path / "run", text, *steady)[2:])[2]
    run = tiercel_here("plan", spec_file(tmp_path, text, *steady), "--measured", tmp_path / "run", "--json")
    assert json.loads(run.stdout)["forecast"]["estimate"] == pytest.approx(7 * seconds)
    with pytest.raises(InputError, match="did not run on GPUs"):
        plan(text, gpu="h100", measured=read_measurements(str(tmp_path / "run")), requires_measurement=True)


def test_time_left_knows_of_the_ramp_and_of_a_longer_phase(text):
    keys = ("phases=[{until_step: 20}, {batch: {seq_length: 128}}]", "train.max_steps=30", "model.hidden_size=2048")
    spec = JobSpec.parse(document(text, *keys, "model.vocab_size=257", "batch.seq_length=64"))
    step_costs, clock, second_per_token = StepCosts(spec, 1), SpeedAverage(), 0.01
    for step in range(1, 5):
        record = {"attempt": 1, "step": step, "time": 999 + second_per_token * spec.phase_schedule.after(step).tokens}
        clock = clock.after(record, step_costs)
    by_tokens = second_per_token * (spec.phase_schedule.end.tokens - spec.phase_schedule.after(4).tokens)
    by_steps = 26 * second_per_token * 4 * 64
    assert 3 * by_steps < clock.seconds_left(step_costs) <= by_tokens  # a large step spreads the update's cost
    assert clock.after({"attempt": 2, "step": 3, "time": 5000}, step_costs).seconds_left(step_costs) is None
