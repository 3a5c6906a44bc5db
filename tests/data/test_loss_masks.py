"""The loss mask is what the model must write, under each kind of template, and nothing of a record is lost."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.data.editions import run_stored_job, stored_spec
from tests.records import chat, jsonl, source
from tests.support import corpus_of, document, run_job, spec_file, tiercel_here
from tiercel.data import rendering, turns
from tiercel.data.chat_records import ChatReader
from tiercel.errors import SpecError
from tiercel.resolving.validation import validate_spec
from tiercel.runs.folder import RunFolder
from tiercel.runs.manifest import Origin

CALLS = "{% for c in m.tool_calls or [] %}CALL {{ c.function.name }} {{ c.function.arguments | tojson }}{% endfor %}"
PROMPT = "{% if add_generation_prompt %}[assistant]{% endif %}"
BODY = "{{ m.content }}" + CALLS + "{{ eos_token }}"


def template(body=BODY, before="", prompt=PROMPT):
    return before + "{% for m in messages %}[{{ m.role }}]" + body + "{% endfor %}" + prompt


# As Qwen3's does, this shows reasoning only after the last question, and always opens it in the last turn.
LAST_QUESTION = (
    "{% set ns = namespace(asked=0) %}{% for m in messages %}{% if m.role == 'user' %}{% set ns.asked = loop.index %}"
    "{% endif %}{% endfor %}"
)
THINKING = template(
    "{% if m.role == 'assistant' and loop.index > ns.asked and (loop.last or m.reasoning_content) %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}" + BODY,
    LAST_QUESTION,
)
PREFILLING = template(
    "{% if m.role == 'assistant' and loop.index > ns.asked %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    + BODY,
    LAST_QUESTION,
    PROMPT.replace("[assistant]", "[assistant]<think>"),
)
MARKED = template(
    "{% if m.role == 'assistant' %}{% generation %}" + BODY + "{% endgeneration %}{% else %}" + BODY + "{% endif %}"
)
# A result stands inside the turn that asked for it, which goes on after it.
RESULTS_INSIDE = (
    "{% for m in messages %}{% if m.role == 'tool' %}={{ m.content }};{% else %}"
    "{% if loop.first or loop.previtem.role != 'tool' %}[{{ m.role }}]{% endif %}{{ m.content }}" + CALLS + "{% if "
    "loop.last or loop.nextitem.role != 'tool' %}{{ eos_token }}{% endif %}{% endif %}{% endfor %}"
    "{% if add_generation_prompt and messages[-1].role != 'tool' %}[assistant]{% endif %}"
)
COUNTING = template("{{ loop.index if m.role == 'user' }}" + BODY)


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **keys):
    return {"role": "assistant", "content": text, **keys}


def calling(arguments=None, **keys):
    function = {"name": "tide", "arguments": arguments or {"port": "Skerry"}}
    return assistant("", tool_calls=[{"type": "function", "function": function}], **keys)


RESULT = {"role": "tool", "content": "3.2"}
CALLED = 'CALL tide {"port": "Skerry"}'


def shown(corpus):
    """Each sequence, the longest first, with what counts in ⟦ ⟧ and the end token as $."""
    (part,) = corpus.train.parts
    found = []
    for _, lengths, tokens in map(part.stream.records, range(part.size)):
        for own in np.split(tokens, np.cumsum(lengths)[:-1]):
            runs = np.split(own, np.flatnonzero(np.diff(own >= 0)) + 1)
            texts = (bytes(ord("$") if t == 256 else t for t in np.maximum(run, ~run)).decode() for run in runs)
            found.append("".join(f"⟦{text}⟧" if n % 2 else text for n, text in enumerate(texts)))
    return sorted(found, key=len, reverse=True)


def keys_for(folder, jinja, record):
    file = jsonl(folder / "chats.jsonl", [record if isinstance(record, dict) else {"messages": record}])
    (folder / "chat.jinja").write_text(jinja)
    alone = ("data.validation_fraction=0", "train.val_every=0", "batch.seq_length=400")
    return file, source(file, "chat"), f"data.chat_template={folder}/chat.jinja", *alone


def masked(folder, jinja, record, *keys):
    return shown(corpus_of(validate_spec(document(*keys_for(folder, jinja, record), *keys)))[1])


@pytest.mark.parametrize(
    ("jinja", "messages", "expected"),
    [
        pytest.param(
            THINKING,
            [user("q"), assistant("a", reasoning_content="r")],
            ["[user]q$[assistant]⟦<think>r</think>a$⟧"],
            id="the tag that opens the reasoning",
        ),
        pytest.param(
            PREFILLING,
            [user("q"), assistant("a"), user("p"), assistant("b", thinking="r")],
            ["[user]q$[assistant]⟦a$⟧[user]p$[assistant]<think>⟦r</think>b$⟧"],
            id="not a tag that the prompt has",
        ),
        pytest.param(
            THINKING,
            [user("q"), calling(reasoning="r"), RESULT, assistant("a", reasoning="s"), user("p"), assistant("b")],
            [
                f"[user]q$[assistant]{CALLED}$[tool]3.2$[assistant]a$[user]p$[assistant]⟦<think></think>b$⟧",
                f"[user]q$[assistant]⟦<think>r</think>{CALLED}$⟧[tool]3.2$[assistant]⟦<think>s</think>a$⟧",
            ],
            id="reasoning that later turns drop",
        ),
        pytest.param(
            RESULTS_INSIDE,
            [user("q"), calling(), RESULT, assistant("a")],
            [f"[user]q$[assistant]{CALLED}=3.2;⟦a$⟧", f"[user]q$[assistant]⟦{CALLED}$⟧"],
            id="never a result inside the turn",
        ),
        pytest.param(
            template("{{ raise_exception('no') if m.role == 'tool' and not loop.previtem.tool_calls }}" + BODY),
            [user("q"), calling('{"port":"Skerry"}'), RESULT, assistant("a")],
            [f"[user]q$[assistant]⟦{CALLED}$⟧[tool]3.2$[assistant]⟦a$⟧"],
            id="a template that checks, and arguments as a string",
        ),
        pytest.param(
            template(BODY.replace(" | tojson", "")),
            [user("q"), calling()],
            [f"[user]q$[assistant]⟦{CALLED}$⟧"],
            id="a template that wants them as a string",
        ),
        pytest.param(
            template("{{ '' + m.content }}" + CALLS + "{{ eos_token }}"),
            [user("q"), calling() | {"content": None}],
            [f"[user]q$[assistant]⟦{CALLED}$⟧"],
            id="a template that wants content beside a call",
        ),
        pytest.param(
            template("{{ m.content[0].text }}{{ eos_token }}"),
            [user("q"), assistant("a")],
            ["[user]q$[assistant]⟦a$⟧"],
            id="a template that wants parts",
        ),
        pytest.param(
            template("{{ m.content }}{{ '\n' }}"),
            [user("q"), assistant("a"), user("p"), assistant("b"), user("bye")],
            ["[user]q\n[assistant]⟦a\n⟧[user]p\n[assistant]⟦b\n$⟧"],
            id="EOS where no token ends a turn",
        ),
        pytest.param(
            "{% for m in messages %}{{ eos_token if m.role == 'user' else '>' }}{{ m.content }}{% endfor %}"
            "{{ '>' if add_generation_prompt }}",
            [user("q"), assistant("a"), user("p"), assistant("b")],
            ["$q>⟦a$⟧p>⟦b$⟧"],
            id="the next message's token where only that ends a turn",
        ),
        pytest.param(
            template(),
            [user("q"), assistant("a<eod>\n")],
            ["[user]q$[assistant]⟦a$⟧"],
            id="one end token",
        ),
        pytest.param(
            template(before="{{ messages[0].role + ':' }}"),
            [assistant("hi"), user("q"), assistant("a")],
            ["assistant:[assistant]⟦hi$⟧[user]q$[assistant]⟦a$⟧"],
            id="an assistant that begins",
        ),
        pytest.param(
            THINKING,
            [user("[assistant]a<eod>"), assistant("a"), user("a"), assistant("a")],
            ["[user][assistant]a$$[assistant]⟦a$⟧[user]a$[assistant]⟦<think></think>a$⟧"],
            id="not a user's copy of a turn",
        ),
        pytest.param(
            MARKED.replace("{{ eos_token }}{% endgeneration %}", "{% endgeneration %}{{ eos_token }}"),
            [user("q"), assistant("a")],
            ["[user]q$[assistant]⟦a$⟧"],
            id="an end token just outside the marks",
        ),
    ],
)
def test_what_counts(tmp_path, jinja, messages, expected):
    assert sorted(masked(tmp_path, jinja, messages)) == sorted(expected)


@pytest.mark.parametrize("jinja", [template(), MARKED], ids=["unmarked", "marked"])
@pytest.mark.parametrize(
    "key", [{"weight": 0}, {"train": False}, {"training": False}, {"loss": False}, {"masked": True}]
)
def test_a_message_can_be_kept_out_of_the_loss(tmp_path, jinja, key):
    messages = [user("q"), assistant("a", **key), user("p"), assistant("b", weight=1)]
    assert masked(tmp_path, jinja, messages) == ["[user]q$[assistant]a$[user]p$[assistant]⟦b$⟧"]


def test_a_record_may_set_the_templates_variables_and_a_key_that_it_reads_is_passed_on(tmp_path):
    record = {"messages": [user("q") | {"mood": "!"}, assistant("a")], "chat_template_kwargs": {"style": "terse"}}
    assert masked(tmp_path, template("{{ m.mood }}" + BODY, "{{ style }}"), record) == ["terse[user]!q$[assistant]⟦a$⟧"]


WORDS_ONLY = template("{{ m.content }}{{ eos_token }}")


@pytest.mark.parametrize(
    ("jinja", "record", "reason"),
    [
        (WORDS_ONLY, [user("q"), calling()], "leaves out the tool call 'tide' of message 2"),
        (WORDS_ONLY, [user("q"), assistant("a", reasoning_content="r")], "leaves out the reasoning of message 2"),
        (WORDS_ONLY, [user("q") | {"name": "Ida"}, assistant("a")], "leaves out the `name` of message 1"),
        (template(), {"messages": [user("q"), calling()], "tools": [{"name": "tide"}]}, "leaves out the tool 'tide'"),
        (
            template().replace("m.tool_calls or []", "(m.tool_calls or [])[:1]"),
            [user("q"), assistant("", tool_calls=calling()["tool_calls"] + calling({"port": "Oban"})["tool_calls"])],
            "leaves out the tool call 'tide'",
        ),
        (
            template().replace("in messages", "in messages if m.role != 'system'"),
            [{"role": "system", "content": "Be brief."}, user("q"), assistant("a")],
            "leaves out the content of message 1",
        ),
        (
            template("{{ m.content.split('</think>')[-1] }}{{ eos_token }}"),
            [user("q"), assistant("<think>Seven less two.</think>Five.")],
            "leaves out the content of message 2",
        ),
        (
            MARKED.replace("m.role == 'assistant'", "m.role != 'user'"),
            [user("q"), calling(), RESULT, assistant("a")],
            "marks the tool's result in message 3 as the assistant's",
        ),
        (
            template(prompt=PROMPT.replace("[assistant]", "Answer: ")),
            [user("q"), assistant("a")],
            "does not show where message 2 begins; put {% generation %}",
        ),
        (
            template(before="{{ raise_exception('no answer') if messages[-1].role == 'user' }}"),
            [user("q"), assistant("a")],
            r"cannot render the prompt for message 2 \(no answer\); put {% generation %}",
        ),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) and "{{" not in value else "",
)
def test_what_would_be_lost_or_cannot_be_told_is_refused(tmp_path, jinja, record, reason):
    with pytest.raises(SpecError, match=f"chats.jsonl, line 1: the chat template {reason}"):
        masked(tmp_path, jinja, record)


def test_keys_that_are_not_read_are_named_unless_the_source_lists_them(tmp_path):
    file, _, *keys = keys_for(tmp_path, template(), chat("q", "a") | {"id": 7, "context": "c", "notes": None})

    def warnings(*own):
        return json.loads(tiercel_here("plan", spec_file(tmp_path, file, *own, *keys), "--json").stdout)["warnings"]

    assert any(note.startswith("Nothing under 'context' in the records") for note in warnings(source(file, "chat")))
    assert not any("Nothing under" in note for note in warnings(source(file, "chat, ignore_keys: [context]")))
    record = {"messages": [user("q"), assistant("a", score=3)], "label": 0}
    listed = source(tmp_path / "chats.jsonl", "chat, ignore_keys: [score, label]")
    assert masked(tmp_path, template(), record, listed) == ["[user]q$[assistant]⟦a$⟧"]


def test_a_run_that_began_on_records_with_the_last_release_keeps_its_mask_and_drops_long_ones(tmp_path):
    messages = [user("q"), assistant("a", weight=0), user("p"), assistant("b", reasoning_content="r")]
    file, *keys = keys_for(tmp_path, THINKING, messages)
    jsonl(file, [{"messages": messages}, chat("q", "a" * 500)])
    assert shown(corpus_of(stored_spec(2, file, *keys))[1]) == [
        "[user]q$[assistant]⟦a$⟧[user]p$[assistant]<think>⟦r</think>b$⟧"
    ]


@pytest.mark.slow
def test_a_branch_of_the_last_releases_run_reads_its_first_records_as_a_new_run_does(tmp_path, text):
    run_stored_job(2, tmp_path / "base", text, "train={max_steps: 2, val_every: 0}", "data.validation_fraction=0")
    keys = keys_for(tmp_path, template(), [user("q"), assistant("a", weight=0), user("p"), assistant("b")])
    origin = Origin(str(tmp_path / "base"), 2)
    run_job(tmp_path / "tuned", *keys, "train.max_steps=4", origin=origin, stop_at=3)
    *_, last = run_job(tmp_path / "tuned", *keys, "train.max_steps=4", origin=origin)
    assert last["loss_tokens"] == len("b$") * last["global_batch_size"]
    data = RunFolder(tmp_path / "tuned").read_manifest().spec.data
    assert (data.edition, data.records_edition) == (2, 3)
    with pytest.raises(SpecError, match="records_edition: only a run that began with an earlier edition"):
        run_job(tmp_path / "new", *keys, "data.records_edition=2")


def sequences(jinja, messages, monkeypatch):
    """What the rendering process would answer, and the number of messages that it renders for that."""
    rendered = []
    render = rendering._Renderer.__call__

    def counting(self, given, add_generation_prompt=False):
        rendered.append(len(given))
        return render(self, given, add_generation_prompt)

    monkeypatch.setattr(rendering.signal, "setitimer", lambda *_: None)
    monkeypatch.setattr(rendering._Renderer, "__call__", counting)
    request = {"source": jinja, "tool_source": None, "variables": {"eos_token": "$"}, "special": ["$"]}
    return rendering._Request(request).sequences(ChatReader(jinja, ()).read({"messages": messages})), sum(rendered)


@pytest.mark.parametrize(
    "jinja", [template(), THINKING, PREFILLING, MARKED], ids=["plain", "qwen", "prefill", "marked"]
)
@pytest.mark.parametrize("step", [[user("q"), assistant("a")], [calling(), RESULT]], ids=["questions", "calls"])
def test_a_long_chat_is_rendered_in_proportion_to_its_length(monkeypatch, jinja, step):
    messages = [user("q"), assistant("a"), user("q"), assistant("a"), *step * 198, user("q"), assistant("a")]
    ((_, spans, _),), rendered = sequences(jinja, messages, monkeypatch)
    assert len(spans) == 201
    assert rendered < 12 * len(messages)


WORDS = st.sampled_from(["a", "b", "a b", "[assistant]a", "think"])
ANSWERS = st.builds(assistant, WORDS) | st.builds(assistant, WORDS, reasoning_content=WORDS)
EXCHANGES = st.builds(
    lambda asked, calls, answer: [user(asked), *[calling(), RESULT] * calls, answer],
    WORDS,
    st.sampled_from([0, 0, 1, 7]),
    ANSWERS,
)


@settings(max_examples=40)
@given(st.sampled_from([THINKING, PREFILLING, COUNTING, RESULTS_INSIDE]), st.lists(EXCHANGES, min_size=1, max_size=5))
def test_windows_give_what_whole_prefixes_give(jinja, exchanges):
    shows_reasoning = "reasoning_content" in jinja
    messages = [
        {key: value for key, value in message.items() if shows_reasoning or key != "reasoning_content"}
        for exchange in exchanges
        for message in exchange
    ]
    with pytest.MonkeyPatch.context() as monkeypatch:
        windowed, _ = sequences(jinja, messages, monkeypatch)
        monkeypatch.setattr(turns.ChatMasker, "_window", lambda self, index: messages[:index])
        assert sequences(jinja, messages, monkeypatch)[0] == windowed
    assert sum(len(set(spans)) for _, spans, _ in windowed) == sum(each["role"] == "assistant" for each in messages)
