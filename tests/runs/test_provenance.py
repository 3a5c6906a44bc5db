"""The record of what made a run: in its log and its manifest, and as `status`, `compare` and the model card give it."""

import json
import random
import shutil
from dataclasses import asdict
from importlib.metadata import version
from unittest import mock

import pytest
import torch

from tests.runs.histories import SPEC, begin, save, take_step
from tests.support import FIXTURES, column, events, run_job, tiercel_here
from tiercel.driver.inputs import initial_weights
from tiercel.driver.launchers.local import LocalLauncher
from tiercel.errors import RunFailed, SpecError
from tiercel.runs import compaction, provenance
from tiercel.runs.branches import create_branch
from tiercel.runs.events import Summary
from tiercel.runs.folder import RunFolder
from tiercel.runs.provenance import differences, read_provenance, status_rows, weights_fingerprint
from tiercel.storage import locate

TINY = FIXTURES / "griffin-tiny"


def made(step, workers=1, torch_version="2.9"):
    settings = {"parallel.tensor": 1, "batch.micro_batch_size": 2}
    versions = {"tiercel": "0.3.0", "torch": torch_version}
    return {"step": step, "workers": workers, "versions": versions, "devices": {"H100": workers}, "settings": settings}


def write_run(place, *attempts):
    """Log attempts, each as its last step and its record, or else the step from which it went on with none."""
    folder, reached = RunFolder(place), 0
    with folder.writing() as log:
        begin(folder, log)
        for number, (last, record) in enumerate(attempts, 1):
            first = record if isinstance(record, int) else record["step"]
            log.append("start", attempt=number, step=first)
            if first < reached:
                log.append("rewind", step=first, from_step=reached)
            if not isinstance(record, int):
                log.append("provenance", **record)
            for step in range(first + 1, last + 1):
                take_step(log, step, random.Random(step))
                if step % 5 == 0:
                    save(folder, log, step)
            reached = last
    return folder


def spans(folder, step=None):
    found = read_provenance(RunFolder(folder.place), step)["spans"]
    return [(span["from_step"], span["to_step"], span["attempt"], span["workers"]) for span in found]


@pytest.mark.parametrize("sealed_from", [2**22, 500])
def test_the_records_follow_the_true_curve_through_rewinds_compaction_and_branches(tmp_path, monkeypatch, sealed_from):
    monkeypatch.setattr(compaction, "SEALED_FROM", sealed_from)
    folder = write_run(
        tmp_path / "run",
        (12, made(0)),
        (14, made(10, workers=2)),  # all of it is trained again
        (22, made(10)),  # as the first was
        (27, made(20, workers=3)),
        (20, made(15, workers=4)),
        (30, made(20, workers=5)),
    )
    assert bool(folder.events.sealed()) == (sealed_from == 500)
    assert spans(folder) == [(1, 15, 1, 1), (16, 20, 5, 4), (21, 30, 6, 5)]
    assert spans(folder, 17) == [(1, 15, 1, 1), (16, 17, 5, 4)]
    create_branch(folder, 20, child := RunFolder(tmp_path / "branch"), SPEC)
    assert spans(child) == [(1, 15, 1, 1), (16, 20, 5, 4)]


def test_a_summary_that_was_stored_without_records_restores():
    stored = json.loads(json.dumps(asdict(Summary(reached=3))))
    del stored["provenance"]
    assert Summary.restore(stored) == Summary(reached=3)


def test_status_gives_what_changed_and_the_steps_of_which_nothing_is_known(tmp_path):
    folder = write_run(tmp_path, (5, 0), (10, made(5)), (15, made(10, torch_version="2.9, 2.10")))
    assert list(status_rows(read_provenance(folder))) == [
        ("software", "steps 1 to 5: not recorded"),
        ("software", "from step 6: tiercel 0.3.0, torch 2.9"),
        ("devices", "from step 6: 1 x H100"),
        ("layout", "from step 6: workers.count=1 batch.micro_batch_size=2"),
        ("software", "from step 11: tiercel 0.3.0, torch 2.9, 2.10"),
    ]


def test_differences_are_those_that_the_stored_specs_do_not_show(tmp_path):
    histories = ([(5, made(0))], [(5, made(0, workers=2)), (10, made(5, torch_version="2.10"))], [(5, 0)])
    plain, changed, old = (read_provenance(write_run(tmp_path / str(n), *each)) for n, each in enumerate(histories))
    spec = {"workers.count": "1"}
    assert differences([plain, changed, old], [spec] * 3) == {
        "torch version": ["2.9", "2.9; 2.10", "not recorded"],
        "workers.count as trained": ["1", "2; 1", "not recorded"],
    }
    assert differences([plain, old, None], [spec] * 3) == {}
    began = [plain | {"initial_model": {"name": "a/b", "fingerprint": digit * 64, "revision": digit}} for digit in "12"]
    assert differences(began, [spec] * 2)["initial model"][1] == "fingerprint 2222222222222222, revision 2"


def change_last_byte(file):
    content = file.read_bytes()
    file.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


@pytest.mark.parametrize("read_whole_up_to", [2**30, 0])
def test_a_fingerprint_follows_the_weights_and_not_their_place(tmp_path, monkeypatch, read_whole_up_to):
    monkeypatch.setattr(provenance, "_READ_WHOLE_UP_TO", read_whole_up_to)
    copy = shutil.copytree(TINY, tmp_path / "copy")
    assert weights_fingerprint(locate(copy)) == weights_fingerprint(locate(TINY))
    change_last_byte(copy / "model.safetensors")
    assert weights_fingerprint(locate(copy)) != weights_fingerprint(locate(TINY))


@pytest.mark.slow
def test_a_run_keeps_its_initial_model_and_from_step_0_refuses_other_weights(tmp_path, text):
    run_job(tmp_path / "base", text, "train.max_steps=1")
    tiercel_here("export", tmp_path / "base", model := tmp_path / "secret-model", "--no-check")
    keys = (f"model={{init_from: {model}}}", "train.max_steps=3")
    run_job(run := tmp_path / "run", text, *keys, stop_at=1)
    fingerprint, manifest = weights_fingerprint(locate(model)), RunFolder(run).read_manifest()
    assert (manifest.initial_model, initial_weights(manifest)) == ((str(model), fingerprint, None), str(model))

    with mock.patch.object(LocalLauncher, "run", side_effect=RunFailed("before any save")), pytest.raises(RunFailed):
        run_job(unsaved := tmp_path / "unsaved", text, *keys)

    change_last_byte(model / "model.safetensors")
    run_job(run, text, *keys, stop_at=2)  # it has a checkpoint, so it reads no initial weights
    tiercel_here("export", run, tmp_path / "out", "--no-check")
    card = (tmp_path / "out" / "README.md").read_text()
    assert (f"| Initial model | fingerprint {fingerprint[:16]} |" in card, "secret-model" in card) == (True, False)

    for restart in (lambda: run_job(unsaved, text, *keys), lambda: initial_weights(manifest)):
        with pytest.raises(SpecError, match=r"model\.init_from: the weights of .* have changed since the run began"):
            restart()


@pytest.mark.slow
def test_each_attempt_records_what_it_ran_on_and_compare_and_the_card_show_it(tmp_path, text):
    run_job(plain := tmp_path / "plain", text, "train.max_steps=4")
    two = ("workers={count: 2, cpus: 0.5, accelerator: cpu}", "parallel.tensor=2")
    run_job(run := tmp_path / "run", text, "train.max_steps=4", *two, stop_at=2)
    run_job(run, text, "train.max_steps=4")

    first, second = events(run, "provenance")
    assert column([first, second], "step") == [0, 2]
    ours = {"tiercel": version("tiercel"), "torch": torch.__version__, "megatron-core": version("megatron-core")}
    assert first["versions"] == second["versions"] == ours
    ((device, count),) = first["devices"].items()
    assert (count, device.endswith(f"({torch.backends.cpu.get_cpu_capability()})")) == (2, True)
    assert (first["settings"]["workers.cpus"], first["settings"]["train.compile"]) == (0.5, False)

    compared = json.loads(tiercel_here("compare", plain, run, "--plot", tmp_path / "plot.html", "--json").stdout)
    assert compared["keys"] == {}
    assert compared["provenance"] == {
        "workers.count as trained": ["1", "2; 1"],
        "parallel.tensor as trained": ["1", "2; 1"],
        "workers.cpus as trained": ["1.0", "0.5; 1.0"],
    }
    tiercel_here("export", run, tmp_path / "out", "--step", 2, "--no-check")
    card = (tmp_path / "out" / "README.md").read_text()
    assert f"| Devices | 2 x {device} |" in card
    assert "| Layout | workers.count=2 parallel.tensor=2 workers.accelerator=cpu workers.cpus=0.5 " in card
