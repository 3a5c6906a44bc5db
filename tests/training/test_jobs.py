"""Whole jobs on local workers over gloo."""

import hashlib
import json
import math
import shutil

import numpy as np
import pytest
import torch
from torch.distributed import distributed_c10d
from torch.nn.functional import cross_entropy
from torch.testing import assert_close
from torch.utils.data import default_collate

import tiercel
from tests.model.plain_griffin import plain_logits
from tests.support import (
    RAMP_SAMPLES,
    RAMP_SIZES,
    assert_same_run,
    column,
    corpus_of,
    curve,
    document,
    events,
    held_out_of,
    results,
    run_job,
    weights,
)
from tiercel.errors import InputError, RunFailed
from tiercel.model.initialization import initialize
from tiercel.model.loading import whole_griffin
from tiercel.model.parameters import traits_of
from tiercel.runs.folder import RunFolder
from tiercel.storage import locate


@pytest.fixture(scope="module")
def finished(tmp_path_factory, text):
    run_dir = tmp_path_factory.mktemp("finished")
    run_job(run_dir, text)
    return run_dir


def test_the_ramp_is_recorded_and_each_size_ends_with_validation_and_a_checkpoint(finished):
    records = curve(finished)
    assert column(records, "step") == list(range(1, 11))
    assert (column(records, "global_batch_size"), column(records, "consumed_samples")) == (RAMP_SIZES, RAMP_SAMPLES)
    assert column(records, "consumed_tokens") == [32 * samples for samples in RAMP_SAMPLES]
    assert [record["step"] for record in records if "val_loss" in record] == [4, 6, 8, 10]
    saved = [event.data["step"] for event in RunFolder(finished).events.read() if event.kind == "checkpoint"]
    assert (saved, RunFolder(finished).checkpoint_steps()) == ([4, 6, 8, 10], [6, 8, 10])
    assert {(r["attempt"], r["workers"], r["skipped"], r["mfu"]) for r in records} == {(1, 1, False, None)}
    assert all(record["tokens_per_second"] > 0 and record["peak_memory_bytes"] > 1e8 for record in records)


@pytest.mark.parametrize(
    "optimizer",
    ["{lr: 3e-3}", "{lr: 3e-3, betas: [0.7, 0.8], eps: 1e-4, weight_decay: 3, clip_grad: null, warmup_steps: 3}"],
)
def test_a_job_is_plain_adamw_on_the_plain_model(tmp_path, text, optimizer):
    overrides = (f"optimizer={optimizer}", "seed=5")
    records = run_job(tmp_path, text, *overrides)
    spec, corpus = corpus_of(tiercel.JobSpec(**document(text, *overrides)))
    model, keys = whole_griffin(spec.model), spec.optimizer
    initialize(model, spec.seed)
    groups = [{"params": [p], "weight_decay": keys.weight_decay * traits_of(p).decays} for p in model.parameters()]
    adamw = torch.optim.AdamW(groups, betas=keys.betas, eps=keys.eps)

    def loss_on(samples):
        batch = default_collate(samples)
        logits = plain_logits(spec.model, dict(model.named_parameters()), batch["input_ids"], batch["position_ids"])
        return cross_entropy(logits.transpose(1, 2), batch["labels"])

    for record, size, consumed in zip(records, RAMP_SIZES, RAMP_SAMPLES, strict=True):
        samples = [corpus.train[position] for position in range(consumed - size, consumed)]
        tokens = np.array([[*sample["input_ids"], sample["labels"][-1]] for sample in samples], "<u4")
        digests = [hashlib.sha256(np.array([index, *row], "<u4")).hexdigest() for index, row in enumerate(tokens)]
        assert int(record["data_hash"], 16) == sum(int(digest[:16], 16) for digest in digests) % 2**64
        adamw.zero_grad()
        (loss := loss_on(samples)).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), keys.clip_grad or math.inf)
        for group in adamw.param_groups:
            group["lr"] = keys.learning_rate(record["step"], 10)
        adamw.step()
        assert (record["loss"], record["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-5)
    assert records[-1]["val_loss"] == pytest.approx(loss_on(list(held_out_of(spec))).item(), rel=1e-5)
    assert_close(weights(tmp_path), dict(model.named_parameters()), atol=1e-4, rtol=0)


@pytest.mark.slow
def test_the_learning_rate_counts_steps_under_a_ramp(tmp_path, text):
    batch = "batch={seq_length: 8, micro_batch_size: 8, global_batch_size: 16, rampup_batch_size: [8, 8, 160]}"
    optimizer = "optimizer={lr: 1e-3, min_lr: 1e-5, warmup_steps: 10, decay: wsd, wsd_decay_steps: 20}"
    records = run_job(tmp_path, text, batch, optimizer, "train.max_steps=100")
    rates = column(records, "lr")
    peak = records[rates.index(max(rates))]
    assert (peak["step"], peak["consumed_samples"], peak["lr"]) == (10, 80, 1e-3)
    assert rates[79] == 1e-3 > rates[80] > rates[98] > 1e-5
    assert (records[-1]["step"], records[-1]["consumed_samples"], rates[-1]) == (100, 1440, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["workers.count=3", "workers.count=2 parallel.distributed_optimizer=false"])
def test_any_number_of_workers_gives_the_same_run(tmp_path, text, finished, layout):
    records = run_job(tmp_path, text, *layout.split())
    assert_same_run(records, curve(finished), 1e-5)
    assert_close(weights(tmp_path), weights(finished), atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "layouts"),
    [
        ("batch.global_batch_size=12", ["workers.count=2", "workers.count=3", "workers.count=5"]),
        (
            "batch.global_batch_size=6 moe.num_experts=4 moe.capacity_factor=1 moe.z_loss_coeff=0.01",
            ["workers.count=4", "workers.count=4 parallel.expert=4"],
        ),
        ("batch.global_batch_size=3 moe.num_experts=4", ["workers.count=4 parallel.expert=2 parallel.pipeline=2"]),
    ],
)
def test_a_batch_that_does_not_divide_runs_with_weightless_fillers(tmp_path, text, keys, layouts):
    keys = (*keys.split(), "batch.micro_batch_size=1", "batch.rampup_batch_size=null", "train.max_steps=4")
    expected = run_job(tmp_path / "alone", text, *keys)
    for layout in layouts:
        assert_same_run(run_job(tmp_path / layout, text, *keys, *layout.split()), expected, 1e-5)


@pytest.mark.parametrize(
    ("workers", "distributed", "precision"),
    [
        (1, "true", "32"),
        *(pytest.param(1, *case, marks=pytest.mark.thorough) for case in (("true", "bf16"), ("false", "bf16"))),
        pytest.param(1, "false", "32", marks=pytest.mark.thorough),
        *(pytest.param(2, *case, marks=pytest.mark.slow) for case in (("true", "bf16"), ("false", "32"))),
        *(pytest.param(2, *case, marks=pytest.mark.thorough) for case in (("true", "32"), ("false", "bf16"))),
    ],
)
def test_a_resume_in_the_middle_of_the_ramp_is_bit_for_bit(tmp_path, text, workers, distributed, precision):
    keys = (f"workers.count={workers}", f"parallel.distributed_optimizer={distributed}", f"precision={precision}")
    straight = run_job(tmp_path / "straight", text, *keys)
    assert len(run_job(tmp_path / "resumed", text, *keys, stop_at=5)) == 5
    resumed = run_job(tmp_path / "resumed", text, *keys)
    assert results(resumed) == results(straight)
    assert column(resumed, "attempt") == [1] * 5 + [2] * 5
    assert_close(weights(tmp_path / "resumed"), weights(tmp_path / "straight"), atol=0, rtol=0)


@pytest.mark.slow
def test_a_run_may_change_its_workers_and_recomputation_at_every_resume(tmp_path, text, finished):
    run_job(tmp_path, text, "workers.count=3", stop_at=3)
    run_job(tmp_path, text, "parallel.distributed_optimizer=false", "model.recompute_granularity=full", stop_at=7)
    records = run_job(tmp_path, text, "workers.count=2")
    assert column(records, "workers") == [3] * 3 + [1] * 4 + [2] * 3
    assert_same_run(records, curve(finished), 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "tolerance"), [("32", 1e-3), ("bf16", 5e-2)])
def test_gpus_give_the_cpus_run(tmp_path, text, finished, precision, tolerance):
    keys = ("workers.accelerator=gpu", f"workers.count={min(2, torch.cuda.device_count())}", f"precision={precision}")
    run_job(tmp_path, text, *keys, stop_at=5)
    assert_same_run(run_job(tmp_path, text, *keys), curve(finished), tolerance)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "validated", "kept"),
    [
        ("train.val_every=3 train.checkpoint_every=4 train.keep_checkpoints=9", [3, 6, 9, 10], [4, 8, 10]),
        ("train.val_every=0 train.checkpoint_every=1 train.keep_checkpoints=2", [], [9, 10]),
    ],
)
def test_validation_and_checkpoint_intervals(tmp_path, text, overrides, validated, kept):
    records = run_job(tmp_path, text, "batch.rampup_batch_size=null", "batch.global_batch_size=2", *overrides.split())
    assert [record["step"] for record in records if "val_loss" in record] == validated
    assert RunFolder(tmp_path).checkpoint_steps() == kept


def test_a_stepwise_schedule_and_a_token_budget(tmp_path, text):
    schedule = ("batch.rampup_batch_size=null", "batch.schedule=[[0, 2], [4, 6], [10, 16]]")
    records = run_job(tmp_path, text, *schedule, "train={max_tokens: 1000}")
    assert column(records, "global_batch_size") == [2, 2, 6, 16]


def test_gradients_that_stay_infinite_fail_the_job(tmp_path, text):
    with pytest.raises(RunFailed, match="not finite in 2 steps in a row, up to step 3"):
        run_job(tmp_path, text, "optimizer.lr=1e30", "train.max_skipped_steps=2")
    assert [(r["skipped"], r["grad_norm"] is None) for r in curve(tmp_path)] == [(False, False), *[(True, True)] * 2]
    assert column(events(tmp_path, "end"), "outcome") == ["failed"]


def test_steps_after_the_last_checkpoint_are_replayed_and_stand_once(tmp_path, text, finished):
    folder = RunFolder(shutil.copytree(finished, tmp_path / "run"))
    folder.checkpoint(10).remove()
    records = run_job(folder.place, text)
    assert results(records) == results(curve(finished))
    assert column(records, "attempt") == [1] * 8 + [2] * 2
    assert [e.data for e in folder.events.read() if e.kind == "rewind"] == [
        {"attempt": 2, "step": 8, "from_step": 10, "reason": None}
    ]


def test_a_finished_run_is_left_as_it_is(text, finished):
    before = sorted(locate(finished).files(), key=str)
    run_job(finished, text)
    assert sorted(locate(finished).files(), key=str) == before


def test_a_resume_refuses_whatever_would_change_the_result(text, finished):
    with pytest.raises(InputError) as caught:
        run_job(finished, text, "optimizer.lr=1e-4", "train.max_steps=11", "train.val_every=5")
    assert [problem.path for problem in caught.value.problems] == [("optimizer", "lr"), ("train", "max_steps")]
    assert "in a branch" in str(caught.value)


@pytest.mark.slow
def test_data_may_move_but_not_change(tmp_path, text, finished):
    run_job(tmp_path / "run", text, stop_at=9)
    moved = shutil.copytree(text, tmp_path / "moved")
    (moved / "more.txt").write_text("more")
    with pytest.raises(InputError, match="moved has changed since the run began"):
        run_job(tmp_path / "run", moved)
    (moved / "more.txt").unlink()
    assert results(run_job(tmp_path / "run", moved)) == results(curve(finished))


def test_a_newer_format_is_refused(tmp_path, finished):
    (tmp_path / "run.json").write_text(json.dumps({**json.loads((finished / "run.json").read_text()), "format": 99}))
    with pytest.raises(InputError, match=r"format 99.*upgrade Tiercel"):
        tiercel.load(tmp_path)


def test_no_collective_gives_up_before_the_stall_timeout(tmp_path, text, monkeypatch):
    """NCCL's own limit is ten minutes, and that of megatron-core's groups thirty."""
    timeouts, create = [], distributed_c10d._new_process_group_helper

    def recording(*arguments, timeout, **options):
        timeouts.append(timeout.total_seconds())
        return create(*arguments, timeout=timeout, **options)

    monkeypatch.setattr(distributed_c10d, "_new_process_group_helper", recording)
    run_job(tmp_path, text, "train={max_steps: 1, stall_timeout_s: 7200}")
    assert len(timeouts) > 10
    assert min(timeouts) > 7200
