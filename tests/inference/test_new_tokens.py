"""A vocabulary that grows in `init_from`, and a model that learns to reason and call a tool with new tokens."""

import json
import re

import pytest
import tokenizers
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.records import TEMPLATE, chat, jsonl, source
from tests.support import run_job, spec_file, tiercel_here, weights
from tiercel import load
from tiercel.data.tokenizer import load_tokenizer
from tiercel.errors import SpecError

HYBRID = "model={preset: hybrid-100m, num_layers: 4, hidden_size: 32, num_attention_heads: 2, num_query_groups: 2}"
STANDING_STILL = ("optimizer.lr=1e-30", "train={max_steps: 1, val_every: 0}")
MARKERS = "data.add_tokens=[<turn>, <end>]"


@pytest.fixture(scope="module")
def base(tmp_path_factory, text, tokenizer):
    """An export with an untied head."""
    home = tmp_path_factory.mktemp("base")
    run_job(home / "run", text, HYBRID, f"data.tokenizer={tokenizer}", "train={max_steps: 2, val_every: 0}")
    tiercel_here("export", home / "run", home / "base", "--no-check")
    return home / "base"


@pytest.fixture(scope="module")
def grown(tmp_path_factory, base, text):
    run = tmp_path_factory.mktemp("grown") / "run"
    run_job(run, text, f"model={{init_from: {base}}}", MARKERS, *STANDING_STILL)
    return run


def test_new_rows_are_drawn_as_transformers_draws_them_and_the_old_ones_stay(base, grown):
    theirs = AutoModelForCausalLM.from_pretrained(base)
    old = theirs.config.vocab_size
    theirs.resize_token_embeddings(old + 2)
    ours = load(grown)
    for own, other in ((ours.embedding, theirs.get_input_embeddings()), (ours.head, theirs.lm_head)):
        mean, spread = other.weight[:old].mean(0), other.weight[:old].std()
        assert_close(own.weight[:old], other.weight[:old], atol=1e-20, rtol=0)
        own_noise, their_noise = ((each.weight[old : old + 2] - mean).std() / spread for each in (own, other))
        assert 0.5 < own_noise / their_noise < 2
        assert not torch.equal(own.weight[old], own.weight[old + 1])


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["tensor", pytest.param("pipeline", marks=pytest.mark.thorough)])
def test_any_layout_grows_the_same_rows(tmp_path, base, grown, text, layout):
    keys = (f"model={{init_from: {base}}}", MARKERS, "workers.count=2", f"parallel.{layout}=2")
    run_job(tmp_path, text, *keys, *STANDING_STILL)
    assert_close(weights(tmp_path), weights(grown), atol=1e-20, rtol=0)


def test_a_tokenizer_file_that_extends_the_models_grows_it_too_and_the_run_resumes(tmp_path, base, grown, text):
    built = tokenizers.Tokenizer.from_file(str(base / "tokenizer.json"))
    built.add_special_tokens(["<turn>", "<end>"])
    built.save(str(tmp_path / "grown.json"))
    keys = (f"model={{init_from: {base}}}", f"data.tokenizer={tmp_path}/grown.json", *STANDING_STILL)
    run_job(tmp_path / "run", text, *keys)
    assert_close(weights(tmp_path / "run"), weights(grown), atol=1e-20, rtol=0)
    assert len(run_job(tmp_path / "run", text, *keys, "train.max_steps=2", amend=True)) == 2


def test_a_model_without_a_tokenizer_grows_only_on_request(tmp_path, base, text):
    (bare := tmp_path / "bare").mkdir()
    for name in ("config.json", "model.safetensors"):
        (bare / name).write_bytes((base / name).read_bytes())
    larger = load_tokenizer(str(base)).with_tokens(["<end>"])
    (tmp_path / "larger.json").write_text(larger.definition)
    keys = (f"model={{init_from: {bare}}}", f"data.tokenizer={tmp_path}/larger.json", *STANDING_STILL)
    with pytest.raises(SpecError, match=f"model.vocab_size: .* set this to {larger.vocabulary} to add rows"):
        run_job(tmp_path / "run", text, *keys)
    assert run_job(tmp_path / "run", text, *keys, f"model.vocab_size={larger.vocabulary}")


@pytest.mark.parametrize("name", ["bytes", "file"])
def test_markers_that_are_no_tokens_are_noticed_and_the_warnings_key_adds_them(tmp_path, tokenizer, name):
    (tmp_path / "chat.jinja").write_text(TEMPLATE)
    file = jsonl(tmp_path / "a.jsonl", [chat("Is <b> bold?", "Yes.")] * 20)
    keys = [source(file, "chat"), f"data.chat_template={tmp_path}/chat.jinja", "batch.seq_length=80"]
    keys += [f"data.tokenizer={'bytes' if name == 'bytes' else tokenizer}", "train={max_steps: 2, val_every: 0}"]
    printed = tiercel_here("data", "prepare", spec_file(tmp_path, file, *keys)).stderr
    (tokens,) = re.findall(r"set data.add_tokens: (\[.*\])", " ".join(printed.split()))
    assert json.loads(tokens) == ["<turn>", "<end>"]
    keys.append(f"data.add_tokens={tokens}")
    assert "add_tokens" not in tiercel_here("plan", spec_file(tmp_path, file, *keys)).stdout
    run_job(tmp_path / "run", file, *keys, stop_at=1)
    assert len(run_job(tmp_path / "run", file, *keys)) == 2
    with pytest.raises(SpecError, match="has changed since the run began"):
        run_job(tmp_path / "run", file, *keys, "data.add_tokens=[<end>]")
    tiercel_here("export", tmp_path / "run", tmp_path / "out", "--no-check")
    reader = AutoTokenizer.from_pretrained(tmp_path / "out", trust_remote_code=True)
    (end,) = reader.encode("<end>", add_special_tokens=False)
    assert end in json.loads((tmp_path / "out" / "generation_config.json").read_text())["eos_token_id"]


# Like Qwen3's, it shows reasoning only after the last question.
REASONING = (
    "{% set ns = namespace(asked=0) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set ns.asked = loop.index %}{% endif %}{% endfor %}"
    "{% for m in messages %}<turn>{{ m.role }}:"
    "{% if m.role == 'assistant' and loop.index > ns.asked %}({{ m.reasoning_content }}){% endif %}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}!{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}<end>"
    "{% endfor %}{% if add_generation_prompt %}<turn>assistant:{% endif %}"
)


def tide_chat(port, level):
    call = {"type": "function", "function": {"name": "tide", "arguments": json.dumps({"at": port})}}
    return [
        {"role": "user", "content": f"Tide at {port}?"},
        {"role": "assistant", "content": None, "reasoning_content": "look", "tool_calls": [call]},
        {"role": "tool", "content": str(level)},
        {"role": "assistant", "content": f"{level} m.", "reasoning_content": "read"},
    ]


@pytest.mark.slow
@pytest.mark.thorough
def test_a_tuned_model_reasons_calls_waits_answers_and_stops_in_transformers(tmp_path, text):
    small = HYBRID.replace("32", "64")
    run_job(tmp_path / "base.run", text, small, "train={max_steps: 10, val_every: 0}")
    tiercel_here("export", tmp_path / "base.run", tmp_path / "base", "--no-check")
    cases = [(port, level) for port in "ABCDEF" for level in range(1, 10)]
    unseen = [("A", 3), ("D", 7), ("F", 1)]
    file = jsonl(tmp_path / "a.jsonl", [{"messages": tide_chat(*case)} for case in cases if case not in unseen])
    (tmp_path / "chat.jinja").write_text(REASONING)
    keys = (
        f"model={{init_from: {tmp_path}/base}}",
        f"data={{chat_template: {tmp_path}/chat.jinja, validation_fraction: 0}}",
        source(file, "chat"),
        MARKERS,
        "batch={seq_length: 100, micro_batch_size: 8, global_batch_size: 8}",
        "optimizer={lr: 5e-3, warmup_steps: 10}",
        "train={max_epochs: 60, val_every: 0}",
    )
    run_job(tmp_path / "run", file, *keys)
    tiercel_here("export", tmp_path / "run", tmp_path / "tuned")
    model, reader = (each.from_pretrained(tmp_path / "tuned") for each in (AutoModelForCausalLM, AutoTokenizer))

    def reply(messages):
        prompt = reader.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        return reader.decode(model.generate(**prompt, max_new_tokens=60)[0, prompt["input_ids"].shape[1] :])

    for port, level in unseen:
        question, call, result, _ = tide_chat(port, level)
        call["tool_calls"][0]["function"]["arguments"] = {"at": port}
        assert reply([question]) == f'(look)!tide{{"at": "{port}"}}<end>'
        assert reply([question, call, result]) == f"(read){level} m.<end>"
