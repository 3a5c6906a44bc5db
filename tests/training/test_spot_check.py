from functools import partial

import pytest

from tests.distributed.test_exact import BASE, MODELS, bits, keys_of
from tests.support import curve, run_job
from tests.tampering import flip_bits, in_workers
from tiercel.errors import RunFailed
from tiercel.runs.folder import RunFolder
from tiercel.training.spot_check import outvoted


@pytest.mark.parametrize(
    ("twins", "hashes", "expected"),
    [
        ([0, 0, 0], [7, 7, 7], []),
        ([0, 0, 0], [9, 7, 7], [0]),
        ([0, 1, 0, 1, 0, 1], [7, 8, 7, 8, 7, 9], [5]),
        ([0, 0], [7, 9], [0, 1]),
        ([0, 1], [7, 9], []),
    ],
)
def test_a_majority_of_twins_decides(twins, hashes, expected):
    assert outvoted(twins, hashes) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "worker", "element", "named"),
    [
        ("3", 1, 3, [1]),
        pytest.param("2", 0, None, [0], marks=pytest.mark.thorough),  # it disagrees with itself
        pytest.param("2", 0, 3, [0, 1], marks=pytest.mark.thorough),  # and here nothing can tell the two apart
        pytest.param("2 pipeline=2", 1, None, [1], marks=pytest.mark.thorough),
        pytest.param("6 pipeline=2", 4, 3, [4], marks=pytest.mark.thorough),
    ],
)
def test_a_worker_that_flips_bits_is_named_before_anything_is_saved(tmp_path, text, layout, worker, element, named):
    keys = (*BASE, *keys_of(layout), "train.spot_check_every=5", "train.checkpoint_every=2")
    with in_workers(partial(flip_bits, worker=worker, bit=0, element=element)), pytest.raises(RunFailed) as failure:
        run_job(tmp_path, text, *keys)
    message = str(failure.value)
    assert message.startswith("the spot check of step 2 has failed")
    assert [rank for rank in range(6) if f"worker {rank} on" in message] == named
    assert not RunFolder(tmp_path).checkpoints()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "layout", "exact"),
    [
        ("bias FP8", "1", "true"),
        pytest.param("bias FP8", "4 expert=2", "true", marks=pytest.mark.thorough),
        pytest.param("dense fp16", "4 pipeline=2 interleave=2", "true", marks=pytest.mark.thorough),
        pytest.param("dropless", "4 context=2", "false", marks=pytest.mark.thorough),
        pytest.param("dense bf16 Muon", "3", "false", marks=pytest.mark.thorough),
    ],
)
def test_checks_of_sound_workers_change_nothing(tmp_path, text, model, layout, exact):
    keys = (*BASE, *MODELS[model].split(), *keys_of(layout), f"train.exact={exact}")
    for every in (0, 1):
        run_job(tmp_path / str(every), text, *keys, f"train.spot_check_every={every}")
    assert bits(tmp_path / "1") == bits(tmp_path / "0")


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.timeout(1800)
def test_ten_thousand_checks_raise_no_alarm(tmp_path, text):
    keys = (
        "model={num_layers: 2, hidden_size: 16, num_attention_heads: 2, block_pattern: [recurrent, attention]}",
        "batch={seq_length: 8, micro_batch_size: 1, global_batch_size: 2, rampup_batch_size: null}",
        "train={max_steps: 10000, val_every: 0, spot_check_every: 1, checkpoint_every: 10000, on_divergence: continue}",
        "workers={count: 2, cpus: 0.5}",
    )
    run_job(tmp_path, text, *keys)
    assert len(curve(tmp_path)) == 10_000
