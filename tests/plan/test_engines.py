"""The plan says where a model will run, and which key keeps it from an engine."""

import json

import pytest
import tokenizers

from tests.inference.hybrids import HYBRID
from tests.support import document, spec_file, tiercel_here
from tiercel.plan.plan import make_plan
from tiercel.resolving.targets import obstacles
from tiercel.resolving.validation import validate_spec
from tiercel.spec.model import ModelSpec
from tiercel.spec.presets import PRESETS

WITH_OUR_FILE = "transformers with trust_remote_code"
NATIVE = ("stock transformers", "vLLM", "SGLang", "llama.cpp")


def blocked(source, *keys):
    plan = make_plan(validate_spec(document(source, HYBRID, *keys)), None)
    return {engine.name: [each.key for each in engine.obstacles] for engine in plan.engines if not engine.runs}


@pytest.mark.parametrize("preset", PRESETS)
def test_every_hybrid_preset_runs_everywhere_and_every_preset_with_our_file(preset):
    model = ModelSpec.parse({"preset": preset})
    assert not obstacles("modelling-file", model, None)
    assert (not obstacles("gguf", model, None)) is preset.startswith("hybrid")
    assert (not obstacles("recurrent_gemma", model, None)) is preset.startswith("recurrentgemma")


@pytest.mark.parametrize(
    ("keys", "engines"),
    [
        ("model.qk_norm=false", NATIVE),
        ("model.activation=gelu", NATIVE),
        ("model.gated_linear_unit=false", NATIVE),
        ("model.linear_bias=true", NATIVE),
        ("model.logits_soft_cap=30", NATIVE),
        ("model.position_embedding_type=none", NATIVE),
        ("model.scale_embeddings=true|model.tie_embeddings=true", NATIVE),
        ("model.block_pattern=[gated_delta, attention]", NATIVE),
        ("model.block_pattern=[gated_delta]", NATIVE),
        ("model.block_pattern=[global_attention, gated_delta]", ("SGLang", "llama.cpp")),
        ("model.block_options.gated_delta.value_head_size=8", ("llama.cpp",)),
        ("moe.num_experts=1024", ("llama.cpp",)),
        ("moe.layer_freq=2|moe.num_experts=4", NATIVE),
        ("moe.load_balancing=bias|moe.num_experts=4", NATIVE),
        ("moe.router_topk=1|moe.num_experts=4", NATIVE),
        ("moe.pre_softmax=true|moe.num_experts=4", NATIVE),
    ],
)
def test_the_plan_names_the_key_that_is_in_the_way(text, keys, engines):
    assert blocked(text, *keys.split("|")) == {engine: [keys.partition("=")[0]] for engine in engines}


@pytest.mark.parametrize(
    "key",
    [
        "kv_channels=16",
        "qk_norm=true",
        "attention_gate=true",
        "activation=silu",
        "linear_bias=false",
        "tie_embeddings=false",
    ],
)
def test_recurrent_gemma_has_none_of_the_hybrids_keys(text, key):
    spec = validate_spec(document(text, f"model.{key}"))
    assert [each.key for each in obstacles("recurrent_gemma", spec.model, None)] == [f"model.{key.partition('=')[0]}"]


@pytest.mark.parametrize(
    "change",
    [
        lambda built: setattr(built, "normalizer", tokenizers.normalizers.Lowercase()),
        lambda built: setattr(built, "pre_tokenizer", tokenizers.pre_tokenizers.Metaspace()),
        lambda built: setattr(built.model, "ignore_merges", True),
        lambda built: built.add_special_tokens([tokenizers.AddedToken("<mask>", lstrip=True)]),
    ],
)
def test_a_tokenizer_keeps_a_model_only_from_llama_cpp(tmp_path, text, tokenizer, change):
    assert not blocked(text, f"data.tokenizer={tokenizer}")
    built = tokenizers.Tokenizer.from_file(str(tokenizer))
    change(built)
    built.save(str(file := tmp_path / "tokenizer.json"))
    assert blocked(text, f"data.tokenizer={file}") == {"llama.cpp": ["data.tokenizer"]}


def test_the_command_says_so_in_words_and_as_json(tmp_path, text):
    def rows(*keys):
        lines = tiercel_here("plan", spec_file(tmp_path, text, *keys)).stdout.splitlines()
        return [" ".join(line.split()) for line in lines if line.startswith("will ")]

    assert rows(HYBRID) == ["will run in stock transformers, vLLM, SGLang, llama.cpp"]
    assert rows()[0].endswith(f"transformers (with --format recurrent_gemma, and no left padding), {WITH_OUR_FILE}")
    assert rows(HYBRID, "model.qk_norm=false", "model.linear_bias=true") == [
        f"will run in {WITH_OUR_FILE}",
        f"will not run in {', '.join(NATIVE)}: model.qk_norm must be true; also model.linear_bias",
    ]
    made = json.loads(tiercel_here("plan", spec_file(tmp_path, text, HYBRID, "model.qk_norm=false"), "--json").stdout)
    obstacle = {"key": "model.qk_norm", "reason": "must be true"}
    assert made["engines"][-1] == {"name": "llama.cpp", "format": "gguf", "runs": False, "obstacles": [obstacle]}
