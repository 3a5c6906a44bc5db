"""`train.max_epochs`."""

import json

import pytest

from tests.records import jsonl, source, sums
from tests.support import column, results, run_job, spec_file, tiercel_here
from tiercel.errors import SpecError
from tiercel.runs.folder import RunFolder
from tiercel.runs.manifest import Origin

KEYS = ("batch={seq_length: 32, micro_batch_size: 2, global_batch_size: 2}", "data.validation_fraction=0")


def letters(path, samples):
    path.write_text("".join(chr(97 + n * len(path.name) % 26) for n in range(32 * samples)))
    return path


def epochs(count):
    return f"train={{max_epochs: {count}, val_every: 0}}"


def test_an_epoch_is_the_sources_samples_together_and_the_job_is_that_of_as_many_samples(tmp_path):
    first, second = letters(tmp_path / "a.txt", 3), letters(tmp_path / "bcd.txt", 7)
    keys = (*KEYS, f"data.sources=[{{path: {first}, weight: 1}}, {{path: {second}, weight: 1}}]")
    records = run_job(tmp_path / "run", first, *keys, epochs(1.5))
    assert records[-1]["consumed_samples"] == 14  # the last whole batch within 15
    plain = run_job(tmp_path / "plain", first, *keys, "train={max_samples: 15, val_every: 0}")
    assert results(records) == results(plain)
    assert len(run_job(tmp_path / "stale", first, *keys, epochs(1.5), "train.counted_samples=100")) == 7
    plan = json.loads(tiercel_here("plan", spec_file(tmp_path, first, *keys, epochs(1.5)), "--json").stdout)
    assert plan["total_steps"] == 7
    assert RunFolder(tmp_path / "run").read_manifest().spec.train.counted_samples == 15


def test_a_resume_keeps_the_length_and_an_amendment_counts_from_the_start(tmp_path):
    text = letters(tmp_path / "a.txt", 6)
    whole = run_job(tmp_path / "whole", text, *KEYS, epochs(2))
    run_job(run := tmp_path / "run", text, *KEYS, epochs(2), stop_at=2)
    with pytest.raises(SpecError, match=r"train.max_epochs: .* --amend"):
        run_job(run, text, *KEYS, epochs(3))
    assert results(run_job(run, text, *KEYS, epochs(2))) == results(whole)
    assert results(run_job(run, text, *KEYS, epochs(2))) == results(whole)
    assert column(run_job(run, text, *KEYS, epochs(3), amend=True), "step")[-1] == 9


def test_a_branch_onto_records_counts_their_epochs_alone(tmp_path):
    text, file = letters(tmp_path / "a.txt", 6), jsonl(tmp_path / "a.jsonl", sums(20))
    run_job(tmp_path / "base", text, *KEYS, epochs(1))
    keys = (*KEYS, source(file, "completion"), epochs(2))
    records = run_job(tmp_path / "tuned", text, *keys, origin=Origin(str(tmp_path / "base"), 3))
    _, prepared = RunFolder(tmp_path / "tuned").read_manifest().data["sources"]
    assert records[-1]["consumed_samples"] == 6 + 2 * prepared.packings[32].samples
    assert sum(column(records[3:], "loss_tokens")) == 2 * sum(len(each["completion"]) + 1 for each in sums(20))


def test_less_than_a_step_is_refused(tmp_path):
    with pytest.raises(SpecError, match=r"train.max_epochs: the first step alone takes 2 samples"):
        run_job(tmp_path / "run", letters(tmp_path / "a.txt", 6), *KEYS, epochs(0.2))
