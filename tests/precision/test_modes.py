"""Whole jobs in every precision."""

from functools import cache

import pytest
import torch
from torch.testing import assert_close

from tests.support import RAMP_SAMPLES, column, curve, results, run_job, weights
from tiercel.checkpoints.manager import open_checkpoint
from tiercel.errors import RunFailed
from tiercel.kernels.fp8 import WEIGHT
from tiercel.runs.folder import RunFolder
from tiercel.spec.precision import engine_is_installed

SHORT = ("batch.global_batch_size=4", "batch.rampup_batch_size=[2, 2, 8]", "train.max_steps=20", "train.val_samples=2")
EXPERTS = "moe={num_experts: 4, layer_freq: 2, ffn_hidden_size: 32}"
TENSORWISE = "fp8: e4m3, fp8_recipe: tensorwise"
MODES = {
    "fp32": "mode: 32",
    "bf16": "mode: bf16",
    "bf16 sums": "mode: bf16, grad_reduce_in_fp32: false",
    "autocast": "mode: bf16, params_dtype: fp32, autocast_enabled: true",
    "fp16": "mode: 16, fp16_loss_scale: 256",
    "delayed": "fp8: hybrid",
    "e4m3": "fp8: e4m3",
    "margin": "fp8: hybrid, fp8_margin: 1",
    "history": "fp8: hybrid, fp8_amax_history_len: 4, fp8_amax_compute_algo: max",
    "no wgrad": "fp8: hybrid, fp8_wgrad: false",
    "tensorwise": TENSORWISE,
    "first": f"{TENSORWISE}, first_last_layers_bf16: true, num_layers_at_start_in_bf16: 1",
    "last": f"{TENSORWISE}, first_last_layers_bf16: true, num_layers_at_end_in_bf16: 1",
    "dynamic": "mode: 16, fp16_initial_loss_scale: 262144, fp16_loss_scale_window: 3",
    "fp16 and FP8": "mode: 16, fp16_initial_loss_scale: 262144, fp8: hybrid",
}
NEVER_SKIP = list(MODES)[:-2]


def keys(mode):
    return (*SHORT, EXPERTS, f"precision={{{MODES[mode]}}}")


@pytest.fixture(scope="module")
def straight(tmp_path_factory, text):
    @cache
    def run(mode):
        run_job(run_dir := tmp_path_factory.mktemp("run"), text, *keys(mode))
        return run_dir

    return run


def amax_state(run_dir, step):
    return open_checkpoint(RunFolder(run_dir).checkpoint(step)).state()["precision"]["fp8"]


@pytest.mark.slow
def test_every_setting_has_an_effect_and_follows_fp32(straight):
    losses = {mode: column(curve(straight(mode)), "loss") for mode in NEVER_SKIP}
    assert len(set(map(tuple, losses.values()))) == len(losses)
    for mode in NEVER_SKIP:
        assert losses[mode] == pytest.approx(losses["fp32"], rel=0.05 if "fp8" in MODES[mode] else 0.01), mode
    master = weights(straight("bf16"))["layers.1.mlp.up.weight"]
    assert not torch.equal(master, master.bfloat16().float())


@pytest.mark.slow
@pytest.mark.parametrize(
    "mode",
    [
        *("bf16", "dynamic", "history"),
        *(
            pytest.param(mode, marks=pytest.mark.thorough)
            for mode in ("fp32", "autocast", "tensorwise", "fp16 and FP8")
        ),
    ],
)
def test_twenty_steps_equal_ten_and_ten(tmp_path, text, straight, mode):
    run_job(tmp_path, text, *keys(mode), stop_at=10)
    resumed = run_job(tmp_path, text, *keys(mode), "model.recompute_granularity=full")
    assert results(resumed) == results(curve(straight(mode)))
    assert_close(weights(tmp_path), weights(straight(mode)), atol=0, rtol=0)


@pytest.mark.slow
def test_a_batch_that_overflows_is_run_again_and_no_step_is_lost(tmp_path, text):
    records, fp32 = run_job(tmp_path / "fp16", text, "precision=16"), run_job(tmp_path / "fp32", text)
    assert (column(records, "skipped"), column(records, "consumed_samples")) == ([False] * 10, RAMP_SAMPLES)
    assert column(records, "loss") == pytest.approx(column(fp32, "loss"), rel=2e-3)
    scale = records[0]["loss_scale"]
    assert 2**10 < scale < 2**24
    started_there = run_job(tmp_path / "there", text, f"precision={{mode: 16, fp16_initial_loss_scale: {scale}}}")
    assert results(started_there) == results(records)  # so the tries that overflowed have left no trace


@pytest.mark.parametrize("scale", ["fp16_loss_scale: 1e9", "fp16_min_loss_scale: 1e9"])
def test_a_step_that_overflows_at_the_lowest_scale_is_skipped_and_moves_no_weight(tmp_path, text, scale):
    keys = (f"precision={{mode: 16, {scale}}}", "train.max_skipped_steps=3")
    run_job(tmp_path, text, *keys, stop_at=1)
    before = weights(tmp_path)
    assert [(r["skipped"], r["grad_norm"]) for r in run_job(tmp_path, text, *keys, stop_at=2)] == [(True, None)] * 2
    assert_close(weights(tmp_path), before, atol=0, rtol=0)
    with pytest.raises(RunFailed, match=r"3 steps in a row, up to step 3 .*loss scale was"):
        run_job(tmp_path, text, *keys)


def test_a_short_job_that_skips_most_of_its_steps_fails(tmp_path, text):
    with pytest.raises(RunFailed, match="10 steps in a row, up to step 10"):
        run_job(tmp_path, text, "precision={mode: 16, fp16_loss_scale: 1e9}")


def test_the_job_reports_its_precision_and_back_end(straight):
    folder = RunFolder(straight("history"))
    assert folder.read_manifest().spec.precision.fp8_backend == "torch"
    reported = next(folder.events.events_on_curve("start"))["precision"]
    assert reported == "bf16-mixed with FP8 (hybrid, delayed) through torch, emulated on the CPU"


@pytest.mark.slow
def test_dense_and_expert_ranks_lower_the_scale_together(tmp_path, text, straight):
    records, expected = (
        run_job(tmp_path, text, *keys("dynamic"), "workers.count=2", "parallel.expert=2"),
        curve(straight("dynamic")),
    )
    assert column(records[:4], "loss_scale") == column(expected[:4], "loss_scale")
    assert len(set(column(records, "loss_scale"))) > 1
    assert records[-1]["loss"] == pytest.approx(expected[-1]["loss"], rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["parallel.expert=2", "parallel.pipeline=2 precision.pipeline_dtype=fp32"])
def test_the_saved_amax_covers_every_rank_and_loads_on_another_layout(tmp_path, text, layout):
    batch = (*keys("delayed"), "batch.rampup_batch_size=null")
    run_job(tmp_path / "alone", text, *batch, stop_at=1)
    run_job(tmp_path / "split", text, *batch, "workers.count=2", *layout.split(), stop_at=1)
    alone, split = (amax_state(tmp_path / name, 1) for name in ("alone", "split"))
    assert split["names"] == alone["names"]
    assert_close(split["amax"], alone["amax"], rtol=0.25, atol=0)  # the first step scales by what each rank sees
    assert_close(split["amax"][:, WEIGHT], alone["amax"][:, WEIGHT], rtol=0, atol=0)
    resumed = run_job(tmp_path / "split", text, *batch, *layout.split()[1:], stop_at=2)
    assert resumed[-1]["loss"] == pytest.approx(
        run_job(tmp_path / "alone", text, *batch, stop_at=2)[-1]["loss"], rel=0.01
    )


@pytest.mark.gpu
@pytest.mark.parametrize(
    "settings",
    [
        "fp8_backend: torch",
        "fp8_backend: torch, fp8_recipe: tensorwise, fp8_wgrad: false",
        "fp8_amax_history_len: 8, fp8_amax_compute_algo: max",
        "fp8_recipe: tensorwise",
        "fp8_recipe: blockwise",
        "fp8_recipe: mxfp8",
        "fp8_param_gather: true",
        "fp8_recipe: mxfp8, fp8_param_gather: true, reuse_grad_buf_for_mxfp8_param_ag: true",
        "fp8_dot_product_attention: true",
        "fp8_multi_head_attention: true",
    ],
)
def test_fp8_on_a_gpu_follows_bf16_and_resumes(tmp_path, text, settings):
    needed = (10, 0) if "mxfp8" in settings else (9, 0)
    if torch.cuda.get_device_capability() < needed or not ("torch" in settings or engine_is_installed()):
        pytest.skip(f"needs compute capability {needed} and, but for the torch back end, Transformer Engine")
    shape = "model={num_layers: 3, hidden_size: 256, num_attention_heads: 2, window_size: 128}"
    common = (
        *SHORT,
        EXPERTS,
        shape,
        "batch.seq_length=128",
        "data.reset_at_documents=false",
        "workers.accelerator=gpu",
    )
    fp8 = (*common, f"precision={{fp8: hybrid, {settings}}}")
    run_job(tmp_path / "fp8", text, *fp8, stop_at=10)
    records = run_job(tmp_path / "fp8", text, *fp8, "model.recompute_granularity=full")
    expected = run_job(tmp_path / "bf16", text, *common)
    assert column(records, "loss") == pytest.approx(column(expected, "loss"), rel=0.05)
    assert column(records, "loss") != column(expected, "loss")
