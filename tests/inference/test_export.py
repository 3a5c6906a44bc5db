"""Exports, and training on from them."""

import errno
import json
import shutil

import pytest
import torch
from torch.testing import assert_close

from tests.support import FIXTURES, column, curve, document, results, run_job, spec_file, tiercel, tiercel_here, weights
from tiercel import load
from tiercel.errors import InputError, RunFailed, SpecError
from tiercel.inference import export as exporting
from tiercel.inference import export_weights
from tiercel.resolving.pretrained import EXPORT_FORMAT
from tiercel.resolving.validation import validate_spec
from tiercel.runs.folder import RunFolder
from tiercel.storage import locate

pytestmark = pytest.mark.slow

STANDING_STILL = ("optimizer.lr=1e-30", "train.max_steps=1")
SHARDED = ("workers.count=4", "parallel.tensor=2", "parallel.pipeline=2")


def export(run_dir, out, *step, **options):
    return exporting.export(RunFolder(run_dir), locate(out), *step, **options)


@pytest.fixture(scope="module")
def dense(tmp_path_factory, text, tokenizer):
    run_job(run_dir := tmp_path_factory.mktemp("dense"), text, "model.window_size=16", f"data.tokenizer={tokenizer}")
    return run_dir


def from_export(folder):
    return f"model={{init_from: {folder}}}"


def test_transformers_gives_the_same_logits_on_both_sides_of_the_window(dense, tmp_path, tokenizer):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    run = tiercel_here("export", dense, tmp_path / "out", "--format", "recurrent_gemma")
    assert "step 10" in run.stdout, run.stderr
    assert "transformers' logits differ by" in run.stdout
    ours, theirs = load(dense), AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    for length in (15, 16, 17, 18, 50):
        tokens = torch.randint(290, (2, length), generator=torch.Generator().manual_seed(length))
        assert_close(theirs(tokens, use_cache=False).logits, ours(tokens), atol=1e-4, rtol=0)
    reader = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert reader.eos_token_id == theirs.config.eos_token_id == 0
    assert reader.decode(reader("7 times 6 is 42, or so.")["input_ids"]) == "7 times 6 is 42, or so."


def test_the_default_is_right_under_left_padding_where_the_stock_class_is_not(dense, tmp_path):
    default, stock = export(dense, tmp_path / "default"), export(dense, tmp_path / "stock", format="recurrent_gemma")
    assert (default.format, default.obstacles) == ("modelling-file", [])
    assert max(default.difference, default.padded_difference, stock.difference) < 1e-4
    assert stock.padded_difference > 1e-3
    assert export(dense, tmp_path / "by choice", modelling_file=True, check=False).format == "modelling-file"


def test_the_check_fails_a_model_that_reads_its_padding(dense, tmp_path, monkeypatch):
    from tiercel.inference.modeling_griffin import GriffinForCausalLM

    forward = GriffinForCausalLM.forward
    monkeypatch.setattr(GriffinForCausalLM, "forward", lambda self, tokens, **_: forward(self, tokens))
    with pytest.raises(RunFailed, match="in the logits of a left-padded batch"):
        export(dense, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_what_the_modelling_file_has_saved_loads(dense, tmp_path):
    from tiercel.inference.modeling_griffin import GriffinForCausalLM

    export(dense, tmp_path / "out", check=False)
    GriffinForCausalLM.from_pretrained(tmp_path / "out").save_pretrained(tmp_path / "saved")
    assert_close(weights(tmp_path / "saved"), weights(dense), atol=0, rtol=0)


def test_a_dense_export_in_several_files_goes_on_with_the_same_loss_on_any_layout(dense, text, tmp_path, monkeypatch):
    monkeypatch.setattr(export_weights, "_FILE_BYTES", 50_000)
    export(dense, out := tmp_path / "out", 8, check=False, format="recurrent_gemma")
    assert len(list(out.glob("model-*.safetensors"))) > 2
    (record,) = run_job(tmp_path / "run", text, from_export(out), *STANDING_STILL, *SHARDED)
    assert record["val_loss"] == pytest.approx(curve(dense)[7]["val_loss"], rel=1e-6)


def test_sharded_experts_are_exported_with_a_modelling_file_and_go_on_with_the_same_loss(text, tmp_path):
    experts = ("moe.num_experts=4", "moe.capacity_factor=1", "workers.count=2")
    last = run_job(tmp_path / "first", text, *experts, "parallel.expert=2")[-1]
    run = tiercel_here("export", tmp_path / "first", out := tmp_path / "out")
    assert "with a modelling file for trust_remote_code (transformers' logits differ by" in run.stdout
    assert_close(weights(out), weights(tmp_path / "first"), atol=0, rtol=0)
    sliced = ("workers.count=2", "parallel.tensor=2")
    (record,) = run_job(tmp_path / "second", text, from_export(out), *STANDING_STILL, *sliced)
    assert record["val_loss"] == pytest.approx(last["val_loss"], rel=1e-6)
    assert record["moe_drop_rate"] > 0


def test_the_exported_byte_tokenizer_gives_bytes(text, tmp_path):
    from tokenizers import Tokenizer

    run_job(tmp_path / "run", text, "train.max_steps=1")
    export(tmp_path / "run", tmp_path / "out", check=False)
    sentence = "naïve 鷹\n\t\x00 end"
    assert Tokenizer.from_file(str(tmp_path / "out" / "tokenizer.json")).encode(sentence).ids == [*sentence.encode()]


@pytest.mark.parametrize(
    "key", ["scale_embeddings=false", "logits_soft_cap=null", "num_gate_blocks=2", "position_embedding_type=none"]
)
def test_what_recurrent_gemma_cannot_express_is_refused_there_and_kept_by_default(text, tmp_path, key):
    run_job(tmp_path / "run", text, f"model.{key}", "train={max_steps: 1, val_every: 0}")
    with pytest.raises(InputError, match=f"as recurrent_gemma, for which model.{key.partition('=')[0]} must"):
        export(tmp_path / "run", tmp_path / "out", format="recurrent_gemma")
    export(tmp_path / "run", tmp_path / "out")
    tokens = torch.arange(20)[None]
    assert torch.equal(load(tmp_path / "out")(tokens), load(tmp_path / "run")(tokens))


def test_a_resume_no_longer_needs_the_weights_it_began_with(dense, text, tmp_path):
    export(dense, out := tmp_path / "out", check=False)
    expected = run_job(tmp_path / "whole", text, from_export(out))
    run_job(tmp_path / "run", text, from_export(out), stop_at=4)
    (out / "model.safetensors").unlink()
    assert results(run_job(tmp_path / "run", text, from_export(out))) == results(expected)
    assert column(expected, "loss")[0] < curve(dense)[0]["loss"] - 0.5


def test_an_export_overwrites_nothing_and_names_the_steps_it_has(dense, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="already exists"):
        export(dense, tmp_path)
    with pytest.raises(InputError, match="6, 8, 10"):
        export(dense, tmp_path / "out", 7)
    assert [file.name for file in tmp_path.iterdir()] == ["notes.txt"]


def test_init_from_refuses_another_shape_no_tokenizer_and_a_newer_format(text, tmp_path):
    tiny = shutil.copytree(FIXTURES / "griffin-tiny", tmp_path / "tiny")
    with pytest.raises(SpecError, match=r"model\.num_layers: does not fit the weights"):
        validate_spec(document(text, from_export(tiny), "model.num_layers=5", "data.tokenizer=bytes"))
    run = tiercel(
        "train", spec_file(tmp_path, text, "model={init_from: ./tiny}"), "--no-ray", "--run-dir", tmp_path / "run"
    )
    assert (run.returncode, "data.tokenizer" in run.stderr) == (2, True), run.stderr
    (tiny / "tiercel.json").write_text(json.dumps({"format": EXPORT_FORMAT + 1}))
    with pytest.raises(SpecError, match="upgrade Tiercel"):
        validate_spec(document(text, from_export(tiny)))


@pytest.mark.thorough
def test_init_from_takes_a_hub_name(dense, text, tmp_path):
    """The hub's client finds the model in its caches, as it does on a machine without a network."""
    export(dense, tmp_path / "out", check=False)
    cached = tmp_path / "home" / "cache" / "hub" / "models--team--griffin"
    shutil.copytree(tmp_path / "out", cached / "snapshots" / (commit := "0" * 40))
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(commit)
    env = {"TIERCEL_HOME": str(tmp_path / "home"), "HF_HUB_CACHE": str(cached.parent), "HF_HUB_OFFLINE": "1"}
    spec = spec_file(tmp_path, text, from_export("team/griffin"), *STANDING_STILL)
    run = tiercel("train", spec, "--run-dir", tmp_path / "run", "--no-ray", env=env)
    assert run.returncode == 0, run.stderr
    assert curve(tmp_path / "run")[0]["val_loss"] == pytest.approx(curve(dense)[-1]["val_loss"], rel=1e-6)
    began_from = RunFolder(tmp_path / "run").read_manifest().initial_model
    assert (began_from.name, began_from.revision) == ("team/griffin", commit)


def test_an_unchecked_export_to_a_bucket_holds_one_file_at_a_time_and_a_failed_one_frees_its_name(
    bucket, undisturbed, monkeypatch
):
    monkeypatch.setattr(export_weights, "_FILE_BYTES", 50_000)
    take, on_disk = type(bucket).take, []

    def counting(place, file):
        on_disk.append(len(list(file.parent.glob("*.safetensors"))))
        if len(on_disk) == 2:
            raise OSError(errno.EACCES, "Access denied")
        take(place, file)

    monkeypatch.setattr(type(bucket), "take", counting)
    with pytest.raises(InputError, match="Access denied"):
        exporting.export(RunFolder(undisturbed), bucket / "model", check=False)
    exporting.export(RunFolder(undisturbed), bucket / "model", check=False)
    assert max(on_disk) == 1 < sum(file.place.suffix == ".safetensors" for file in bucket.files())
    assert_close(weights(bucket / "model"), weights(undisturbed), atol=0, rtol=0)
