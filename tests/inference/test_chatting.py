"""A model is pre-trained, tuned and exported, and then answers."""

import json
import random
from itertools import product

import pytest
from transformers import pipeline
from typer.testing import CliRunner

from tests.records import TEMPLATE, chat, for_chats, jsonl, source
from tests.support import run_job, tiercel_here
from tiercel.errors import InputError, SpecError
from tiercel_service.cli.main import app

pytestmark = pytest.mark.slow

NO_SPECIAL_TOKENS = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}|{% endfor %}{{ 'a:' * add_generation_prompt }}"
)
WORDS = random.Random(0).sample(list(map("".join, product("abcdef", repeat=3))), 216)
TUNING = (
    "batch={seq_length: 64, micro_batch_size: 8, global_batch_size: 8}",
    "optimizer={lr: 1e-2, warmup_steps: 5}",
    "train={max_steps: 160, val_samples: 2}",
)


def answer(word):
    return word[-1].upper() * 2


@pytest.mark.parametrize(
    "kind", ["bpe", *(pytest.param(each, marks=pytest.mark.thorough) for each in ("bytes", "no special tokens"))]
)
def test_a_tuned_model_answers_questions_that_it_has_not_seen(tmp_path, text, tokenizer, kind):
    named = for_chats(tokenizer, tmp_path / "t", None) if kind == "bpe" else "bytes"
    run_job(tmp_path / "base", text, f"data.tokenizer={named}")
    tiercel_here("export", tmp_path / "base", base := tmp_path / "base-model", "--no-check")
    with pytest.raises(InputError, match="no chat template"):
        tiercel_here("generate", base, "--chat", "--prompt", "abc")

    templates = {"bpe": TEMPLATE, "bytes": NO_SPECIAL_TOKENS.replace("|", "{{ eos_token }}")}
    (template := tmp_path / "chat.jinja").write_text(templates.get(kind, NO_SPECIAL_TOKENS))
    seen, unseen = WORDS[8:], WORDS[:8]
    chats = [chat(word, answer(word), *(seen[n - 1], answer(seen[n - 1])) * (n % 2)) for n, word in enumerate(seen)]
    keys = (f"model={{init_from: {base}}}", f"data.chat_template={template}", *TUNING)
    run_job(run := tmp_path / "tuned", text, source(jsonl(tmp_path / "a.jsonl", chats), "chat"), *keys)
    template.unlink()
    tiercel_here("export", run, out := tmp_path / "model")

    if kind != "no special tokens":
        ask = pipeline("text-generation", str(out), trust_remote_code=True, device="cpu")
        said = [ask(chat(word)["messages"], do_sample=False, max_new_tokens=9)[0]["generated_text"] for word in unseen]
        assert [messages[-1]["content"] for messages in said] == list(map(answer, unseen))
    greedy = ["--chat", "--temperature", "0"]
    assert tiercel_here("generate", out, *greedy, "--prompt", unseen[0]).stdout == f"{answer(unseen[0])}\n"
    (scored,) = json.loads(tiercel_here("evaluate", out, tmp_path / "a.jsonl", "--kind", "chat", "--json").stdout)
    assert scored["loss"] < 0.1
    told = ("--system", "Be brief.", "--top-k", 1, "--max-tokens", 9, "--prompt", unseen[0])
    assert tiercel_here("generate", out, "--chat", *told).stdout == tiercel_here("generate", out, *greedy, *told).stdout
    typed = CliRunner().invoke(app, ["generate", str(run), *greedy], input="\n".join(unseen[:2]))
    assert typed.stdout.split() == list(map(answer, unseen[:2]))


def test_a_run_keeps_its_templates_and_may_be_given_one_later(tmp_path, text):
    (template := tmp_path / "chat.jinja").write_text(NO_SPECIAL_TOKENS)
    file = jsonl(tmp_path / "a.jsonl", [chat(word, answer(word)) for word in WORDS])
    run_job(run := tmp_path / "run", text, stop_at=4)
    keys = (source(file, "chat"), f"data.chat_template={template}")
    run_job(run, text, *keys, stop_at=6, amend=True)
    template.write_text(TEMPLATE)
    with pytest.raises(SpecError, match=r"chat\.jinja has changed since the run began"):
        run_job(run, text, *keys)
    template.unlink()
    assert run_job(run, text, *keys)[-1]["loss_tokens"] == 16 * 2 * (len("AA|") + 1)  # EOS ends each turn
    with pytest.raises(InputError, match="no chat template"):
        tiercel_here("generate", run, "--chat", "--step", 4, "--prompt", "a")
