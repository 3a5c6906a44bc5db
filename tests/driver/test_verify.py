import json
from functools import partial

import pytest

from tests.support import column, copy_run, run_job, tiercel_here
from tests.tampering import flip_bits, in_workers
from tiercel.driver.verification import verify
from tiercel.errors import InputError
from tiercel.runs.folder import RunFolder
from tiercel.runs.manifest import Origin

pytestmark = pytest.mark.slow

KEYS = (
    "workers={count: 3, cpus: 0.5}",
    "train={max_steps: 10, checkpoint_every: 4, keep_checkpoints: 2, val_every: 0}",
)


def content(folder):
    return {file: (file.stat().st_mtime_ns, file.is_file() and file.read_bytes()) for file in folder.rglob("*")}


@pytest.fixture(scope="module")
def flipped(tmp_path_factory, text):
    """A run of ten steps on three workers, one of which flipped a low bit of one gradient in step 6."""
    run_dir = tmp_path_factory.mktemp("flipped")
    with in_workers(partial(flip_bits, worker=1, step=6, bit=8)):
        run_job(run_dir, text, *KEYS)
    return run_dir


def test_one_worker_finds_a_flipped_bit_at_its_step_and_leaves_the_run_alone(flipped):
    before = content(flipped)
    result = tiercel_here("verify", flipped)
    assert result.exit_code == 1
    assert result.stdout.startswith("step 6 differs, first in the backward pass or the reduction; attempt 1")
    assert "grad_hash" in result.stdout
    assert "loss" not in result.stdout
    assert content(flipped) == before


def test_a_range_begins_at_the_checkpoint_before_it(flipped):
    result = tiercel_here("verify", flipped, "--from-step", 10, "--set", "parallel.pipeline=2", "--json")
    assert result.exit_code == 0
    expected = {"first_step": 9, "last_step": 10, "hashed_steps": [10], "mismatch": None, "changes": []}
    assert json.loads(result.stdout) == expected


def test_the_list_of_checkpoints_has_their_hashes(flipped):
    listed = json.loads(tiercel_here("checkpoints", flipped, "--json").stdout)
    stored = [checkpoint.read_index()["weights_hash"] for checkpoint in RunFolder(flipped).checkpoints()]
    assert column(listed, "weights_hash") == stored
    assert len(set(stored)) == len(stored) > 1


def test_the_hashes_of_a_pruned_checkpoint_are_still_compared(flipped):
    assert 4 not in RunFolder(flipped).checkpoint_steps()
    found = verify(RunFolder(flipped), to_step=5)
    assert (found.hashed_steps, found.mismatch) == ([4], None)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("override", "stage"),
    [
        ({"seed": 5}, "the samples"),
        ({"optimizer.lr": 1.0}, "the learning rate"),
        ({"precision": "bf16"}, "the forward pass"),
    ],
)
def test_it_says_what_differs(flipped, override, stage):
    mismatch = verify(RunFolder(flipped), overrides=override).mismatch
    assert (mismatch.step, mismatch.stage) == (1, stage)


@pytest.mark.thorough
def test_an_update_that_differs_shows_in_the_hashes(flipped):
    mismatch = verify(RunFolder(flipped), 10, overrides={"optimizer.weight_decay": 0.5}).mismatch
    assert mismatch.step == 10
    assert "weights_hash" in mismatch.values


@pytest.mark.parametrize("steps", [(11, None), (3, 2), (1, 11)])
def test_steps_that_the_run_lacks_are_refused(flipped, steps):
    with pytest.raises(InputError, match="the run has steps 1 to 10"):
        verify(RunFolder(flipped), *steps)


@pytest.mark.thorough
def test_each_step_is_replayed_with_the_settings_that_trained_it(tmp_path, text):
    """The stored spec has only the last attempt's."""
    keys = (*KEYS, "train.keep_checkpoints=1", "phases=[{until_step: 7}, {optimizer: {lr: 1e-3}}]")
    run_job(tmp_path / "parent", text, *keys, "batch.micro_batch_size=1", stop_at=2)
    branch = partial(run_job, tmp_path / "branch", text, *keys, origin=Origin(str(tmp_path / "parent"), 2))
    branch("workers.count=2", "parallel.tensor=2", stop_at=3)
    branch("workers.count=2", "train.exact=false", stop_at=5)
    branch("workers.count=1", "train.exact=true")
    moved = copy_run(tmp_path / "branch", tmp_path / "moved")
    found = verify(moved)
    assert (found.first_step, found.hashed_steps[-1], found.mismatch) == (1, 10, None)
    with pytest.raises(InputError, match=r"workers\.count: step 4 was trained without train\.exact.* use 2"):
        verify(moved, overrides={"workers.count": 4})
