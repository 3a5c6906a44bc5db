"""Held-out text that is also trained on: much of it is refused, and a little is left out."""

import shutil
import tracemalloc

import numpy as np
import pytest

from tests.records import jsonl
from tests.support import document, events, held_out_of, run_job, tiercel_here
from tiercel.data.document_hashes import DocumentHashes
from tiercel.data.token_files import TokenFile, TokenWriter, type_for
from tiercel.errors import SpecError
from tiercel.resolving.validation import validate_spec
from tiercel.runs.manifest import Origin
from tiercel.storage import locate


def documents(path, numbers):
    return jsonl(path, [{"text": f"<{n}> is a document of its own, and no shorter than a line."} for n in numbers])


def held_out(trained, validation=None, *keys):
    keys += ("train.val_samples=null",)
    keys += ("data.validation_fraction=null", f"data.validation={validation}") if validation else ()
    return held_out_of(validate_spec(document(trained, *keys)))


def scored_text(samples):
    """In the order of the source, as far as the samples' own text tells it."""
    return [bytes(sample["labels"][sample["loss_mask"]].astype(np.uint8)) for sample in samples]


@pytest.fixture
def trained(tmp_path):
    (tmp_path / "train").mkdir()
    return documents(tmp_path / "train" / "a.jsonl", range(300)).parent


@pytest.mark.parametrize("kind", ["the file", "a link", "a copy", "the source"])
def test_a_validation_file_that_is_trained_on_is_refused_by_its_path(tmp_path, trained, kind):
    validation = {"the file": trained / "a.jsonl", "the source": trained}.get(kind, tmp_path / "v.jsonl")
    if kind in ("a link", "a copy"):
        validation.symlink_to(trained / "a.jsonl") if kind == "a link" else shutil.copy(trained / "a.jsonl", validation)
    with pytest.raises(SpecError, match=r"data.validation\[0\]: .* in data.sources; .*data.allow_overlap"):
        validate_spec(document(trained, "data.validation_fraction=null", f"data.validation={validation}"))
    assert len(held_out(trained, validation, "data.allow_overlap=true")) > 500


@pytest.mark.parametrize("numbers", [range(100, 140), range(280, 320), [7]], ids=["all", "half", "its only one"])
def test_validation_documents_that_are_trained_on_are_refused_by_their_hashes(tmp_path, trained, numbers):
    validation = documents(tmp_path / "v.jsonl", numbers)
    shared = sum(number < 300 for number in numbers)
    with pytest.raises(SpecError, match=f"{shared} of the {len(numbers)} documents examined in .*v.jsonl are also in"):
        run_job(
            tmp_path / "run",
            trained,
            "data.validation_fraction=null",
            f"data.validation={validation}",
            "train.val_samples=256",
        )
    assert not (tmp_path / "run").exists()


def test_text_is_recognized_in_a_pair_and_in_a_later_phase(tmp_path, trained, text):
    tiercel_here("data", "prepare", trained, "--output", tmp_path / "pair")
    phases = f"phases=[{{until_step: 2}}, {{data: {{sources: [{tmp_path}/pair]}}}}]"
    with pytest.raises(SpecError, match="40 of the 40 documents"):
        held_out(text, documents(tmp_path / "v.jsonl", range(40)), phases, "data.tokenizer=bytes")


def test_a_validation_text_that_is_a_piece_of_a_training_text_is_refused(tmp_path):
    lines = [f"line {n} has enough words in it to be its own\n" for n in range(3000)]
    for name, own in (("all.txt", lines), ("tail.txt", lines[-50:]), ("head.txt", lines[:-55])):
        (tmp_path / name).write_text("".join(own))
    with pytest.raises(SpecError, match=r"50 of 50 lines of .*tail.txt are also in the training source .*all.txt"):
        held_out(tmp_path / "all.txt", tmp_path / "tail.txt")
    assert held_out(tmp_path / "head.txt", tmp_path / "tail.txt")


def test_a_few_duplicates_leave_the_set_and_are_counted(tmp_path, trained):
    validation = documents(tmp_path / "v.jsonl", [*range(400, 420), 5, *range(420, 440), 6, 440])
    samples, clean = held_out(trained, validation), held_out(trained, documents(tmp_path / "w.jsonl", range(400, 441)))
    assert (samples.held_out.duplicates, samples.held_out.documents) == (2, 43)

    def labels(found):
        further = type(found)(found.held_out, found.index, found.seq_length, in_val_loss=False)
        return sorted(b"".join(scored_text(found) + scored_text(further)))

    assert labels(samples) == labels(clean)
    run_job(tmp_path / "run", trained, "data.validation_fraction=null", f"data.validation={validation}", stop_at=1)
    assert any("duplicates of training documents" in each["message"] for each in events(tmp_path / "run", "warning"))


def test_a_held_out_share_loses_what_its_source_repeats_and_is_refused_if_that_is_all(tmp_path, trained):
    documents(trained / "b.jsonl", range(100))
    drawn = held_out(trained).held_out
    assert 0.3 < drawn.duplicates / drawn.documents < 0.7  # 200 of the 400 have a twin
    documents(trained / "b.jsonl", range(300))
    with pytest.raises(SpecError, match=r"every held-out document is repeated .*data\.allow_overlap"):
        held_out(trained)
    assert (
        held_out(trained / "a.jsonl", None, f"data.sources=[{trained}/a.jsonl, {trained}/b.jsonl]").held_out.duplicates
        == 0
    )


@pytest.mark.slow
def test_a_branch_cannot_add_the_runs_held_out_text_to_its_sources(tmp_path, trained):
    validation = documents(tmp_path / "v.jsonl", range(400, 440))
    keys = ("data.validation_fraction=null", f"data.validation={validation}")
    run_job(tmp_path / "run", trained, *keys, stop_at=1)
    more = f"data.sources=[{trained}, {documents(tmp_path / 'more.jsonl', range(300, 500))}]"
    with pytest.raises(SpecError, match=r"more.jsonl has \d+ of the run's \d+ held-out documents"):
        run_job(tmp_path / "branch", trained, *keys, more, origin=Origin(str(tmp_path / "run"), 1))


@pytest.mark.thorough
def test_the_search_takes_no_more_memory_for_more_training_text(tmp_path):
    def peak(count):
        with TokenWriter(index := tmp_path / f"{count}.idx", dtype := type_for(257)) as writer:
            writer.write(np.arange(8 * count) % 251, np.arange(8, 8 * count + 1, 8))
            writer.finish()
        file = TokenFile.open(locate(index))
        tracemalloc.start()
        try:
            hashes = DocumentHashes.of("a", [file], dtype)
            assert hashes.occurrences(hashes.at(np.array([3]))).tolist() == [-(-(count - 3) // 251)]
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(2**19) < 1.1 * peak(2**18)
