"""Chat templates against transformers, and strangers' templates. test_loss_masks.py has reasoning and tools."""

import pytest
from huggingface_hub import try_to_load_from_cache
from transformers import AutoTokenizer

from tests.records import TEMPLATE, chat, for_chats, jsonl, source
from tests.support import corpus_of, document
from tiercel.data.chat import ChatTemplate, TemplateFailed
from tiercel.resolving.validation import validate_spec

TALK = chat("Is 2 times 2 four?", "Yes, naïvely.", "assistant\nYes", " Yes ", "And then?", "")
REWRITING = TEMPLATE.replace("message.content", "('... ' if loop.last and loop.index > 5 else '') + message.content")
MARKING = (
    "{% for m in messages %}<turn>{% if m.role == 'user' %}{{ m.content }}<end>"
    "{% else %}{% generation %}> {{ m.content }}<end>{% endgeneration %}{% endif %}{% endfor %}"
)
PLAIN = "{% for m in messages %}{{ m.role }}: {{ m.content | trim }}{{ '\n\n' }}{% endfor %}"


def trained_on(tmp_path, folder, record):
    """Its ids, and which of them count."""
    file, alone = jsonl(tmp_path / "a.jsonl", [record]), ("data.validation_fraction=0", "train.val_every=0")
    keys = (source(file, "chat"), f"data.tokenizer={folder}", "batch.seq_length=200", *alone)
    tokens = corpus_of(validate_spec(document(file, *keys)))[1].train.parts[0].stream.records(0).tokens
    return [max(token, ~token) for token in tokens], (tokens >= 0).tolist()


def counted_text(reader, ids, counts):
    return reader.decode([token for token, is_counted in zip(ids, counts, strict=True) if is_counted])


@pytest.mark.parametrize(
    ("template", "counted"),
    [
        (TEMPLATE, "Yes, naïvely.<end> Yes <end><end>"),
        ([{"name": "default", "template": REWRITING}], "Yes, naïvely.<end> Yes <end>... <end>"),
        (MARKING, "> Yes, naïvely.<end>>  Yes <end>> <end>"),
    ],
    ids=["unmarked", "rewriting", "marking"],
)
def test_the_ids_are_transformers_and_the_assistants_turns_count(tmp_path, tokenizer, template, counted):
    ids, counts = trained_on(tmp_path, folder := for_chats(tokenizer, tmp_path / "t", template), TALK)
    reader = AutoTokenizer.from_pretrained(folder)
    theirs = reader.apply_chat_template(TALK["messages"], return_assistant_tokens_mask=template == MARKING)
    assert ids == theirs["input_ids"]
    assert counted_text(reader, ids, counts) == counted
    assert counts == theirs.get("assistant_masks", counts)


@pytest.mark.parametrize("saved_by_transformers", [False, True])
@pytest.mark.parametrize("tools", [None, [{"type": "function", "function": {"name": "é"}}]])
def test_named_templates_are_chosen_as_transformers_chooses(tmp_path, tokenizer, tools, saved_by_transformers):
    named = {"default": TEMPLATE, "tool_use": "{{ tools | tojson }}" + TEMPLATE, "rag": "no"}
    folder = for_chats(tokenizer, tmp_path / "t", [{"name": name, "template": text} for name, text in named.items()])
    reader = AutoTokenizer.from_pretrained(folder)
    if saved_by_transformers:
        reader.save_pretrained(folder := tmp_path / "saved")
    ids, _ = trained_on(tmp_path, folder, TALK | {"tools": tools})
    assert ids == reader.apply_chat_template(TALK["messages"], tools)["input_ids"]


@pytest.mark.thorough
@pytest.mark.parametrize("system", [[], [{"role": "system", "content": "Be brief."}]])
def test_smollm2s_real_template(tmp_path, system):
    if not isinstance(file := try_to_load_from_cache("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json"), str):
        pytest.skip("its tokenizer is not in Hugging Face's cache; `make test-thorough` fetches it")
    folder, messages = file.removesuffix("/tokenizer.json"), [*system, *TALK["messages"]]
    (ids, counts), reader = trained_on(tmp_path, folder, {"messages": messages}), AutoTokenizer.from_pretrained(folder)
    assert ids == reader.apply_chat_template(messages)["input_ids"]
    expected = [False] * len(ids)
    for at in range(len(system) + 1, len(messages), 2):
        start = len(reader.apply_chat_template(messages[:at], add_generation_prompt=True)["input_ids"])
        stop = ids.index(reader.convert_tokens_to_ids("<|im_end|>"), start) + 1
        expected[start:stop] = [True] * (stop - start)
    assert counts == expected


@pytest.mark.parametrize(
    ("template", "reason"),
    [
        ("{% include 'secret.txt' %}", "no loader"),
        ("{{ cycler.__init__.__globals__['__builtins__'].open('secret.txt').read() }}", "unsafe"),
        ("{{ messages.pop() }}", "unsafe"),
        ("{{ 'a' * 10**10 }}", "more than 1 GiB"),
        ("{% for _ in range(9999) %}{{ 'a' * 9999 }}{% endfor %}", "more than 4,194,304 characters"),
        ("{{ [1, 2] | random }}", "No filter named 'random'"),
        ("\n{% if %}", "its line 2"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        pytest.param("{{ 9 ** (9 ** 9) }}", "more than 5 s", marks=pytest.mark.slow),
        pytest.param(
            "{% for _ in range(99999) %}" * 3 + "{% endfor %}" * 3, "more than 5 s", marks=pytest.mark.thorough
        ),
    ],
)
def test_a_template_cannot_read_a_file_or_run_for_ever(tmp_path, monkeypatch, template, reason):
    (tmp_path / "secret.txt").write_text("secret")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(TemplateFailed, match=reason):
        ChatTemplate(template, {}, []).render([TALK | {"trained": [1]}] * 2)
    assert ChatTemplate(PLAIN, {}, []).prompt(chat("a")) == "user: a\n\n"
