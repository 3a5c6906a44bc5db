"""Hybrids as transformers' qwen3_5, and the way back."""

import json
import shutil
from functools import cache

import pytest
import torch
from safetensors.torch import load_file
from torch.nn.functional import cross_entropy
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3_5Config, Qwen3_5ForConditionalGeneration

from tests.inference.hybrids import BRIEFLY, KEYS, exported, trained
from tests.support import curve, document, run_job, tiercel_here, weights
from tiercel import load
from tiercel.errors import InputError, RunFailed, SpecError
from tiercel.inference import export_metadata, export_weights
from tiercel.resolving.pretrained import read_pretrained
from tiercel.resolving.qwen3_5_tensors import Qwen35Tensors
from tiercel.resolving.validation import validate_spec
from tiercel.storage import locate

pytestmark = pytest.mark.slow

TOKENS = torch.randint(256, (2, 151), generator=torch.Generator().manual_seed(0))
STANDING_STILL = (*BRIEFLY, "optimizer.lr=1e-30", "train.max_steps=1")


@pytest.fixture(scope="module")
def model(tmp_path_factory, text):
    """Gives the run folder and the export of one of `KEYS`."""

    @cache
    def made(name):
        folder = tmp_path_factory.mktemp("hybrid")
        run = trained(folder / "run", text, *KEYS[name])
        return run, exported(run, folder / "out")

    return made


def saved_by_transformers(export, folder, **options):
    AutoModelForCausalLM.from_pretrained(export).save_pretrained(folder, **options)
    AutoTokenizer.from_pretrained(export).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("lengths", [[150], [70, 1, 2, 77]], ids=["one document", "packed"])
@pytest.mark.parametrize("name", KEYS)
def test_logits_and_every_gradient_are_those_of_transformers(model, name, lengths):
    run, out = model(name)
    ours = load(run)
    theirs, report = AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert type(theirs).__name__ == ("Qwen3_5MoeForCausalLM" if ours.blueprint.moe else "Qwen3_5ForCausalLM")
    assert not any(report.values())
    assert not list(out.glob("*.py"))

    inputs, labels = TOKENS[:, :-1], TOKENS[:, 1:]
    logits = ours(inputs, torch.cat([torch.arange(length) for length in lengths]))
    expected = torch.cat([theirs(alone, use_cache=False).logits for alone in inputs.split(lengths, dim=1)], dim=1)
    assert_close(logits, expected, atol=1e-4, rtol=0)

    for each in (logits, expected):
        cross_entropy(each.flatten(0, 1), labels.flatten()).backward()
    in_memory = Qwen35Tensors(ours.blueprint.model, ours.blueprint.moe, fuses_experts=True)
    gradients = {key: parameter.grad.flatten() for key, parameter in theirs.named_parameters()}
    compared = set(in_memory.fillers())
    for key, parameter in ours.named_parameters():
        parts, fold = in_memory.stored_as(key, tuple(parameter.shape))
        size = parameter.numel() // len(parts)
        found = fold.scale * torch.cat([gradients[part.stored_name][part.start :][:size] for part in parts])
        assert found.any(), key
        # Within 1e-4, and within 1e-3 of the largest element, which is the tighter bound for a small gradient.
        assert (parameter.grad.flatten() - found).abs().max() <= min(1e-4, 1e-3 * found.abs().max()), key
        compared |= {part.stored_name for part in parts}
    assert compared == gradients.keys()


@pytest.mark.parametrize("name", KEYS)
def test_an_export_comes_back_as_the_model_that_trained(model, name):
    run, out = model(name)
    assert load(out).blueprint.moe == load(run).blueprint.moe
    assert_close(weights(out), weights(run), atol=0, rtol=2e-7 if name == "folded" else 0)


@pytest.mark.parametrize(
    ("name", "fused"), [("dense", False), ("other heads", False), ("experts", False), ("folded", True)]
)
def test_what_save_pretrained_wrote_loads_generates_and_is_scored(model, tmp_path, text, name, fused):
    run, out = model(name)
    saved = saved_by_transformers(out, tmp_path, save_original_format=not fused)
    assert any("gate_up_proj" in key for key in load_file(saved / "model.safetensors")) is fused
    assert_close(load(saved)(TOKENS), load(run)(TOKENS), atol=1e-4, rtol=0)
    prompt = ("--prompt", "7 times", "--temperature", 0, "--max-tokens", 8)
    assert tiercel_here("generate", saved, *prompt).stdout == tiercel_here("generate", run, *prompt).stdout
    scored = (
        tiercel_here("evaluate", each, text, "--json", "--seq-length", 32, "--max-tokens", 99) for each in (saved, run)
    )
    got, expected = (json.loads(each.stdout)[0]["loss"] for each in scored)
    assert got == pytest.approx(expected, rel=1e-5)


def test_zeros_that_transformers_has_trained_in_place_are_not_dropped(model, tmp_path):
    out = shutil.copytree(model("folded")[1], tmp_path / "out")
    theirs = AutoModelForCausalLM.from_pretrained(model("folded")[1])
    theirs(TOKENS, labels=TOKENS).loss.backward()
    torch.optim.Adam(theirs.parameters(), 0.01).step()
    theirs.save_pretrained(out)
    assert_close(load(out)(TOKENS), theirs(TOKENS).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "form", "layout"),
    [
        ("folded", "export", "{tensor: 2, expert: 2}"),
        pytest.param("experts", "fused", "{tensor: 2, expert: 2}", marks=pytest.mark.thorough),
        pytest.param("other heads", "saved", "{tensor: 2, pipeline: 2}", marks=pytest.mark.thorough),
    ],
)
def test_training_goes_on_with_the_same_loss_on_any_layout(model, tmp_path, text, monkeypatch, name, form, layout):
    run, out = model(name)
    if form == "export":
        monkeypatch.setattr(export_weights, "_FILE_BYTES", 20_000)
        out = exported(run, tmp_path / "out", check=False)
        assert len(list(out.glob("model-*.safetensors"))) > 10
    else:
        out = saved_by_transformers(out, tmp_path / "out", save_original_format=form != "fused")
    sharded = ("workers.count=4", f"parallel={layout}", "batch.micro_batch_size=2")
    (record,) = run_job(tmp_path / "run", text, f"model={{init_from: {out}}}", *STANDING_STILL, *sharded)
    assert record["val_loss"] == pytest.approx(curve(run)[-1]["val_loss"], rel=1e-5)


def test_the_language_model_of_a_multimodal_checkpoint_loads(model, tmp_path):
    text_config = json.loads((model("dense")[1] / "config.json").read_text())
    text_config["rope_parameters"] |= {"mrope_section": [1, 1, 0], "mrope_interleaved": True}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    torch.manual_seed(0)
    theirs = Qwen3_5ForConditionalGeneration(Qwen3_5Config(text_config=text_config, vision_config=vision)).eval()
    theirs.save_pretrained(tmp_path)
    assert any("visual" in key for key in load_file(tmp_path / "model.safetensors"))
    assert_close(load(tmp_path)(TOKENS), theirs(TOKENS).logits, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ({"rms_norm_eps": 1e-5}, "rms_norm_eps"),
        ({"attention_bias": True}, "attention_bias"),
        ({"linear_conv_kernel_dim": 3}, "linear_conv_kernel_dim"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 4.0}}, "rope_type is 'yarn'"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        ({"layer_types": ["sliding_attention"] * 4}, "layer_types"),
        ({"hidden_size": "32"}, "hidden_size is '32'"),
        ({"num_experts_per_tok": 1}, "num_experts_per_tok is 1"),
        ({"shared_expert_intermediate_size": 0}, "shared_expert_intermediate_size is 0"),
        ({"rope_parameters": [1]}, "does not describe a valid model"),
    ],
)
def test_a_setting_that_tiercel_lacks_is_refused_by_name(model, tmp_path, text, change, named):
    config = json.loads((model("experts")[1] / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | change))
    with pytest.raises(SpecError, match=rf"model\.init_from: .*config\.json.*{named}"):
        validate_spec(document(text, f"model={{init_from: {tmp_path}}}"))


def test_the_keys_that_sglang_reads_describe_the_same_model(model, tmp_path):
    """It reads neither `layer_types` nor the rotary share in `rope_parameters`."""
    config = json.loads((model("dense")[1] / "config.json").read_text())
    del config["layer_types"], config["rope_parameters"]["partial_rotary_factor"]
    assert (config["full_attention_interval"], config["partial_rotary_factor"]) == (4, 0.25)
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert read_pretrained(locate(tmp_path)).model.blocks == load(model("dense")[0]).blueprint.model.blocks
    assert "full_attention_interval" not in json.loads((model("other heads")[1] / "config.json").read_text())


def test_bfloat16_is_rounded_after_the_fold_and_spares_the_decays(model, tmp_path):
    run, out = model("folded")
    whole = load_file(out / "model.safetensors")
    expected = {key: each if key.endswith(("A_log", "dt_bias")) else each.bfloat16() for key, each in whole.items()}
    rounded = exported(run, tmp_path / "out", dtype="bfloat16")
    assert_close(load_file(rounded / "model.safetensors"), expected, atol=0, rtol=0)


def test_autotokenizer_keeps_our_tokenizer_beside_an_moe_and_the_check_sees_if_it_does_not(
    model, tmp_path, monkeypatch
):
    run, out = model("experts")
    for trusts in (False, True):
        assert AutoTokenizer.from_pretrained(out, trust_remote_code=trusts)("naïve 12").input_ids == [
            *"naïve 12".encode()
        ]
    usual = export_metadata._tokenizer_config
    monkeypatch.setattr(export_metadata, "_tokenizer_config", lambda described, _: usual(described, "modelling-file"))
    with pytest.raises(RunFailed, match="as a Qwen3_5Tokenizer, which gives other ids"):
        exported(run, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_hybrid_that_does_not_fit_gets_the_modelling_file_and_is_told_why(tmp_path, text):
    run = trained(tmp_path / "run", text, "model.logits_soft_cap=30")
    said = tiercel_here("export", run, tmp_path / "out").stdout
    assert "with a modelling file for trust_remote_code, because for qwen3_5 model.logits_soft_cap must be null" in said
    for form in ("qwen3_5", "gguf"):
        with pytest.raises(InputError, match=rf"as {form}, for which model\.logits_soft_cap must be null"):
            exported(run, tmp_path / form, format=form)
