"""A URL wherever a path is named."""

import json
import shutil

import pytest
from torch.testing import assert_close

from tests.support import copy_run, curve, document, results, run_job, spec_file, tiercel_here, weights
from tiercel.errors import InputError
from tiercel.resolving.sources import Roots, source_files
from tiercel.resolving.validation import validate_spec
from tiercel.runs.folder import RunFolder
from tiercel.runs.manifest import Origin
from tiercel.spec.job import JobSpec
from tiercel.storage import OnDisk
from tiercel_service.settings import Settings

TREE = ["a.txt", "a-b.txt", "a/b.txt", "a/c/d.md", "a/.hidden", ".git/e.txt", "[x]/f.txt", "t/p.bin", "t/p.idx"]


@pytest.mark.parametrize(
    "source",
    ["a", "a.txt", "*.txt", "**/*.txt", "a/**", "a/*", "a/?.txt", "[x]", "a/.h*", "t", "t/p", "t/p.bin", "t/*.idx"],
)
def test_a_bucket_gives_the_files_that_a_folder_does_in_the_same_order(tmp_path, bucket, source):
    def found(root):
        for name in TREE:
            (root / name).write(b"text")
        return [str(file.place).removeprefix(str(root)) for file in source_files(f"{root}/{source}")]

    assert found(bucket) == found(OnDisk(str(tmp_path))) != []


@pytest.mark.parametrize(
    ("source", "message"), [("none", "does not exist"), ("n*", "holds no files"), ("p", "its .idx")]
)
def test_a_source_that_is_not_in_the_bucket(bucket, source, message):
    (bucket / "p.bin").write(b"")
    with pytest.raises(InputError, match=message):
        source_files(f"{bucket}/{source}")


@pytest.mark.parametrize("key", ["data.sources=[{}]", "data.tokenizer={}", "model.init_from={}"])
@pytest.mark.parametrize("name", ["data-private/a.txt", "*/a.txt", "data*", ""])
def test_data_roots_confine_a_url_as_a_path(bucket, key, name):
    for folder in ("data", "data-private"):
        (bucket / folder / "a.txt").write(b"text")
    roots = Roots([f"{bucket}/data"])
    assert validate_spec(document(bucket / "data"), roots)
    with pytest.raises(InputError, match="leads outside the data roots"):
        validate_spec(document(bucket / "data", key.format(f'"{bucket}/{name}"')), roots)


def test_data_roots_are_split_at_colons_but_not_inside_a_url(tmp_path):
    roots = Settings(data_roots=f"s3://one/data/:{tmp_path}:gs://two:az://three/x").resolve_data_roots()
    assert roots.folders == ["s3://one/data", str(tmp_path), "gs://two", "az://three/x"]
    for text, cure in (("s3://host:9000/data", "AWS_ENDPOINT_URL"), ("s3://key:secret@one", "credentials")):
        with pytest.raises(InputError, match=f"TIERCEL_DATA_ROOTS.*{cure}") as caught:
            Settings(data_roots=text).resolve_data_roots()
        assert "secret" not in str(caught.value)


def test_a_spec_refuses_credentials_and_does_not_repeat_them():
    with pytest.raises(InputError, match=r"data.sources\[0\].path: .*cannot hold credentials") as caught:
        validate_spec(document("s3://key:secret@bucket/text"))
    assert "secret" not in str(caught.value)


@pytest.mark.slow
@pytest.mark.parametrize("store", ["s3", pytest.param("az", marks=pytest.mark.thorough)], indirect=True)
def test_a_whole_project_in_a_bucket(store, tmp_path, text, tokenizer, monkeypatch):
    def command(*arguments):
        run = tiercel_here(*arguments)
        assert run.exit_code == 0, run.output
        return run.stdout

    expected = run_job(tmp_path / "local", text, f"data.tokenizer={tokenizer}")
    monkeypatch.setenv("TIERCEL_STORE", str(store))
    copy_run(text, store / "text")
    copy_run(tokenizer.parent, store / "tokenizer")
    keys = (f"data.tokenizer={store}/tokenizer", "train.profile_steps=[2]")
    run_job(store / "run", store / "text", *keys, stop_at=5)
    assert results(run_job(store / "run", store / "text", *keys)) == results(expected)
    assert {file.place.parts[len(store.parts) + 1] for file in (store / "run").files()} >= {"profiles", "tensorboard"}
    assert results(json.loads(command("metrics", store / "run"))) == results(expected)
    assert json.loads(command("data", "show", store / "run", "--json"))["data_hash"] == expected[0]["data_hash"]
    plan = json.loads(command("plan", spec_file(tmp_path, store / "text", *keys), "--json"))
    assert not plan["sources"][0]["estimated"]

    prefix = command("data", "prepare", store / "text", "--tokenizer", store / "tokenizer", "--output", store / "pair")
    origin = Origin(str(store / "run"), 8)
    assert results(run_job(tmp_path / "branch", prefix.strip(), *keys, origin=origin)) == results(expected)

    command("export", store / "run", store / "export", "--no-check")
    assert_close(weights(store / "export"), weights(tmp_path / "local"), atol=0, rtol=0)
    assert command("evaluate", store / "export", prefix.strip(), "--max-tokens", 99, "--json") == command(
        "evaluate", tmp_path / "local", prefix.strip(), "--max-tokens", 99, "--json"
    )
    standing_still = (f"model={{init_from: {store}/export}}", "optimizer.lr=1e-30", "train.max_steps=1")
    (step,) = run_job(store / "tuned", prefix.strip(), *standing_still)
    assert step["val_loss"] == pytest.approx(expected[-1]["val_loss"], rel=1e-6)


@pytest.mark.slow
def test_a_run_resumes_and_branches_after_its_first_weights_have_gone(tmp_path, text, tokenizer):
    run_job(tmp_path / "base", text, f"data.tokenizer={tokenizer}", stop_at=1)
    tiercel_here("export", tmp_path / "base", tmp_path / "export", "--no-check")
    key = f"model={{init_from: {tmp_path}/export}}"
    expected = run_job(tmp_path / "straight", text, key)
    run_job(tmp_path / "run", text, key, stop_at=4)
    shutil.rmtree(tmp_path / "export")
    assert results(run_job(tmp_path / "run", text, key)) == results(expected)
    assert results(run_job(tmp_path / "branch", text, key, origin=Origin(str(tmp_path / "run"), 8))) == results(
        expected
    )


def test_a_stored_spec_is_read_as_it_was_stored(tmp_path, text):
    run_job(tmp_path, text, "moe.num_experts=2", "data.skip_samples=[[1, 2]]", stop_at=1)
    spec = RunFolder(tmp_path).read_manifest().spec
    assert spec == JobSpec.parse(spec.model_dump(mode="json"))
    (file,) = (tmp_path / "manifests").iterdir()
    stored = json.loads(file.read_bytes())
    stored["spec"]["labels"] = dict.fromkeys(map(str, range(100)), "more than today's limit")
    stored["spec"]["model"]["init_from"] = "/gone"
    file.write_text(json.dumps(stored))
    assert (len(RunFolder(tmp_path).read_manifest().spec.labels), len(curve(tmp_path))) == (100, 1)
    assert weights(tmp_path)
