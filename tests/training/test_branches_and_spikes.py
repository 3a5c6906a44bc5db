import json
import random
import shutil
import struct

import pytest
from tensorboardX.proto.event_pb2 import Event
from torch.testing import assert_close

from tests.support import SPIKY, column, curve, results, run_job, spec_file, tiercel, tiercel_here, weights
from tiercel.errors import InputError
from tiercel.runs.folder import RunFolder
from tiercel.runs.manifest import Origin
from tiercel.training.spikes import SpikeDetector

CONSTANT = (
    "optimizer={lr: 3e-4, decay: constant}",
    "train.max_steps=11",
    "train.checkpoint_every=10",
    "train.val_every=0",
)


@pytest.fixture(scope="module")
def parent(tmp_path_factory, text):
    run_job(run_dir := tmp_path_factory.mktemp("parent"), text, *CONSTANT, "train.keep_checkpoints=9")
    return run_dir


@pytest.mark.slow
def test_a_branch_at_a_tenth_of_the_rate_makes_a_tenth_of_the_update(tmp_path, text, parent):
    doomed = shutil.copytree(parent, tmp_path / "parent")
    keys, origin = (*CONSTANT, "optimizer.lr=3e-5"), Origin(str(doomed), 10)
    run_job(tmp_path / "branch", text, *keys, origin=origin, stop_at=10)
    before = weights(tmp_path / "branch")
    shutil.rmtree(doomed)
    records = run_job(tmp_path / "branch", text, *keys, origin=origin)
    assert records[:10] == curve(parent)[:10]
    assert [records[10][key] for key in ("data_hash", "loss")] == [
        curve(parent)[10][key] for key in ("data_hash", "loss")
    ]
    theirs, ours = (
        {name: weight - before[name] for name, weight in weights(run).items()} for run in (parent, tmp_path / "branch")
    )
    assert_close(ours, {name: update / 10 for name, update in theirs.items()}, atol=6e-7, rtol=1e-3)


@pytest.mark.slow
def test_a_branch_with_another_batch_size_goes_on_in_the_same_samples(tmp_path, text, parent):
    keys = (*CONSTANT, "batch={seq_length: 32, micro_batch_size: 4, global_batch_size: 32}", "train.max_steps=8")
    run_job(tmp_path, text, *keys, origin=Origin(str(parent), 6), stop_at=7)
    assert column(run_job(tmp_path, text, *keys), "consumed_samples") == [4, 8, 12, 16, 24, 32, 64, 96]
    assert [stage.size for stage in RunFolder(tmp_path).read_manifest().spec.stages] == [4, 8, 32]


@pytest.mark.parametrize(
    ("override", "step", "message"),
    [
        ("model.num_layers=4", 10, "model.num_layers: a run keeps the model's shape"),
        ("moe.num_experts=2", 10, "moe.num_experts: a run keeps the model's shape"),
        ("seed=1", 10, "seed: a run keeps its seed"),
        ("data.skip_samples=[[3, 5]]", 10, "only what is skipped after step 10"),
        ("train.max_steps=10", 10, "the job would end at step 10"),
        ("name=x", 9, "no checkpoint of step 9; it has 4, 6, 8, 10, 11"),
    ],
)
def test_what_a_branch_cannot_honour_is_refused(tmp_path, text, parent, override, step, message):
    with pytest.raises(InputError, match=message):
        run_job(tmp_path, text, *CONSTANT, override, origin=Origin(str(parent), step))
    assert not RunFolder(tmp_path).exists()


def tensorboard_losses(run_dir):
    """As TensorBoard reads them: a restart drops the steps from its own on."""
    losses = {}
    for file in sorted((run_dir / "tensorboard").iterdir()):
        content = file.read_bytes()
        while content:
            (size,) = struct.unpack_from("Q", content)
            event, content = Event.FromString(content[12 : 12 + size]), content[16 + size :]
            if event.HasField("session_log"):
                losses = {step: loss for step, loss in losses.items() if step < event.step}
            losses.update((event.step, value.simple_value) for value in event.summary.value if value.tag == "loss")
    return list(losses.values())


@pytest.mark.slow
def test_the_from_option_and_tensorboard(tmp_path, text, parent):
    run = tiercel(
        "train",
        spec_file(tmp_path, text, *CONSTANT),
        "--run-dir",
        tmp_path / "run",
        "--no-ray",
        "--from",
        f"{parent}@8",
    )
    assert run.returncode == 0, run.stderr
    assert results(curve(tmp_path / "run")) == results(curve(parent))
    assert tensorboard_losses(tmp_path / "run") == pytest.approx(column(curve(parent), "loss"))
    longer = ("train", tmp_path / "job.json", "--set", "train.max_steps=20", "--set", "optimizer.lr=1e-4", "--amend")
    tiercel_here(*longer, "--run-dir", tmp_path / "run", "--no-ray")
    assert curve(tmp_path / "run")[-1]["lr"] == 1e-4


def spikes(run_dir):
    return [
        (e.data["from_step"], e.data["to_step"], e.data["samples"])
        for e in RunFolder(run_dir).events.read()
        if e.kind == "spike"
    ]


@pytest.mark.slow
def test_a_spike_is_reported_with_its_samples_also_across_a_resume(tmp_path, spiky):
    run_job(tmp_path / "run", spiky, *SPIKY, stop_at=36)
    assert max(column(run_job(tmp_path / "run", spiky, *SPIKY)[30:], "loss")) > 4
    assert spikes(tmp_path / "run") == [(36, 37, [140, 148])]


@pytest.mark.slow
def test_a_rollback_skips_the_spike_for_good_and_the_spec_repeats_the_run(tmp_path, spiky):
    keys = (*SPIKY, "train.on_spike=rollback")
    run_job(tmp_path / "run", spiky, *keys, stop_at=42)
    records = run_job(tmp_path / "run", spiky, *keys)
    assert (spikes(tmp_path / "run"), max(column(records[30:], "loss")) < 1) == ([(36, 37, [140, 148])], True)
    assert column(records, "attempt") == [1] * 30 + [2] * 12 + [3] * 8
    stored = RunFolder(tmp_path / "run").read_manifest().spec.data.skip_samples
    assert results(run_job(tmp_path / "again", spiky, *keys, f"data.skip_samples={json.dumps(stored)}")) == results(
        records
    )
    assert tensorboard_losses(tmp_path / "run") == pytest.approx(column(records, "loss"))


@pytest.mark.slow
def test_rollbacks_are_bounded(tmp_path, spiky):
    spiky.write_text(spiky.read_text()[: 150 * 32] * 3)
    run_job(tmp_path / "run", spiky, *SPIKY, "train.on_spike=rollback", "train.max_rollbacks=1", "train.max_steps=74")
    assert [e.data["rollback"] for e in RunFolder(tmp_path / "run").events.read() if e.kind == "spike"] == [True, False]


def test_noise_and_a_steep_descent_raise_no_alarm_and_a_new_level_only_one():
    chance, detector = random.Random(0), SpikeDetector()
    losses = [2 + 8 * 0.97**step + chance.gauss(0, 0.1) + 3 * (step >= 4000) for step in range(5000)]
    found = [spike for step, loss in enumerate(losses) if (spike := detector.observe(step, loss, is_last=False))]
    assert [spike.from_step for spike in found] == [4000]
