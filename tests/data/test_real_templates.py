"""Real models' chat templates, which TRL ships, against transformers' ids and two independent loss masks."""

import re
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from tests.data.test_loss_masks import assistant, user
from tests.records import jsonl, source
from tests.support import corpus_of, document, require
from tiercel.data.chat import ChatTemplate
from tiercel.errors import SpecError
from tiercel.resolving.validation import validate_spec

pytestmark = pytest.mark.thorough

PARAMETERS = {"type": "object", "properties": {"port": {"type": "string", "description": "A port."}}}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "The tide.", "parameters": PARAMETERS}}]


def exchange(n, *, thinks, calls):
    def reasoning(text):
        return {"reasoning_content": f"{text} {n}."} if thinks else {}

    call = {"type": "function", "id": "abcdefghi", "function": {"name": "tide", "arguments": {"port": f"Port {n}"}}}
    result = {"role": "tool", "name": "tide", "tool_call_id": "abcdefghi", "content": f"level={n}.2"}
    tool_use = [assistant("", tool_calls=[call], **reasoning("Look up")), result]
    return [user(f"How high is tide {n}?"), *tool_use * calls, assistant(f"About {n} metres.", **reasoning("Round"))]


# What each template can show: r for reasoning, and t for tools.
FAMILIES = {
    "cohere2": "",
    "deepseek_r1_distill": "",
    "deepseekv4_1_flash": "rt",
    "gemma3": "",
    "gemma4_v5": "rt",
    "glm4moe": "rt",
    "glm4_7": "rt",
    "gptoss": "rt",
    "llama3": "",
    "llama3_1": "t",
    "minicpm5": "rt",
    "mistral_large_4": "rt",
    "mistral_nemo": "t",
    "nemotron_3_nano": "rt",
    "olmo3_instruct": "t",
    "phi3": "",
    "qwen2_5": "t",
    "qwen3": "rt",
    "qwen3_5_think": "rt",
    "qwen3_coder": "t",
}
# These templates leave it to the next message to end a turn.
NEXT_TOKENS = {"glm4moe": ("<|user|>", "<|observation|>"), "glm4_7": ("<|user|>", "<|observation|>")}
# A turn's rendering need not begin with the prompt: gpt-oss drops earlier reasoning, and the others open a new one.
HEADERS = {
    "gptoss": "<|start|>assistant",
    "deepseek_r1_distill": "<｜Assistant｜>",  # noqa: RUF001
    "glm4_7": "<|assistant|>",
    "nemotron_3_nano": "<|im_start|>assistant\n",
}
MARKER = r"<[|｜][^\s<>]+[|｜]>|<\|?/?[a-z_]+\|?>|\[/?[A-Z_]{3,}\]"  # noqa: RUF001


def template_of(name):
    require(trl := find_spec("trl"), "trl is not installed; `make test-thorough` does that")
    return (Path(trl.origin).parent / "chat_templates" / f"{name}.jinja").read_text()


def reader_for(folder, name):
    """A byte-level tokenizer that has the template and its markers."""
    jinja, built = template_of(name), tokenizers.ByteLevelBPETokenizer()
    built.train_from_iterator(["How high is the tide? About three metres."], vocab_size=270, min_frequency=1)
    built.add_special_tokens(["<bos>", "<eos>", *sorted(set(re.findall(MARKER, jinja)))])
    fast = PreTrainedTokenizerFast(tokenizer_object=built._tokenizer, bos_token="<bos>", eos_token="<eos>")
    fast.chat_template = jinja
    fast.save_pretrained(folder / name)
    return AutoTokenizer.from_pretrained(folder / name)


def ours(folder, name, messages, tools):
    """Each sequence's ids and loss mask."""
    file = jsonl(folder / "a.jsonl", [{"messages": messages, "tools": tools}])
    keys = (
        f"data.tokenizer={folder / name}",
        "batch.seq_length=16000",
        "data.validation_fraction=0",
        "train.val_every=0",
    )
    (part,) = corpus_of(validate_spec(document(file, source(file, "chat"), *keys)))[1].train.parts
    _, lengths, tokens = part.stream.records(0)
    assert part.size == 1
    return [(np.maximum(own, ~own).tolist(), own >= 0) for own in np.split(tokens, np.cumsum(lengths)[:-1])]


def rendered(reader, messages, tools, **options):
    text = reader.apply_chat_template(messages, tools, tokenize=False, **options)
    return re.sub(r"Current date: \S+", "Current date: 2025-01-01", text)


def turn_by_turn(reader, name, messages, tools):
    """Yield what follows each generation prompt, through the token at which generation stops."""
    for at, message in enumerate(messages):
        if message["role"] == "assistant":
            prompt = rendered(reader, messages[:at], tools, add_generation_prompt=True)
            through = rendered(reader, messages[: at + 1], tools)
            if not through.startswith(prompt):
                header = HEADERS[name]
                asked = through.rindex(messages[at - 1]["content"])
                prompt = through[: through.index(header, asked) + len(header)]
            turn = through[len(prompt) :].rstrip()
            if name == "phi3":
                turn = turn.removesuffix("\n<eos>")
            if name == "olmo3_instruct" and at < len(messages) - 1:  # which has EOS only after the last message
                turn = turn.replace("<eos>", "<|im_end|>")
            if name == "cohere2":
                turn = turn.removesuffix("<|START_OF_TURN_TOKEN|><|CHATBOT_TOKEN|><|START_RESPONSE|>")
            yield turn + NEXT_TOKENS.get(name, ("", ""))["tool_calls" in message]


def counted_runs(reader, ids, mask):
    edges = np.flatnonzero(np.diff([False, *mask, False]))
    return [reader.decode(ids[start:stop]) for start, stop in edges.reshape(-1, 2)]


def chats_for(name):
    """One exchange, and three if the template shows reasoning, without which earlier turns are trained as rewritten."""
    can = FAMILIES[name]
    for thinks in {False, "r" in can}:
        for calls in {0, 2 * ("t" in can)}:
            for count in (1, 3) if thinks else (1,):
                messages = [each for n in range(count) for each in exchange(n, thinks=thinks, calls=calls)]
                yield messages, TOOLS if calls else None


@pytest.mark.parametrize("name", FAMILIES)
def test_the_ids_are_transformers_and_the_mask_is_what_follows_each_generation_prompt(tmp_path, name):
    reader = reader_for(tmp_path, name)
    for messages, tools in chats_for(name):
        found = ours(tmp_path, name, messages, tools)
        added = ("", *NEXT_TOKENS.get(name, ()))
        texts = [rendered(reader, messages[:stop], tools) for stop in range(len(messages), 1, -1)]
        allowed = [reader.encode(text + token, add_special_tokens=False) for text in texts for token in added]
        assert all(ids in allowed for ids, _ in found)
        assert any(ids in allowed[: len(added)] for ids, _ in found), "the whole chat is one of them"
        runs = [run for ids, mask in found for run in counted_runs(reader, ids, mask)]
        expected = list(turn_by_turn(reader, name, messages, tools))
        if "reasoning_content" not in messages[-1]:  # an earlier step may have lost its empty reasoning
            runs, expected = (
                [re.sub(r"(<think>)?\s*</think>\s*", "", run) for run in each] for each in (runs, expected)
            )
        assert sorted(runs) == sorted(expected)


@pytest.mark.parametrize("name", ["cohere2", "gemma3", "glm4moe", "gptoss", "llama3_1", "mistral_large_4", "qwen2_5"])
def test_a_plain_chat_of_many_turns_has_the_mask_of_trls_marked_template(tmp_path, name):
    messages = [each for n in range(5) for each in exchange(n, thinks=False, calls=0)]
    reader, marked = reader_for(tmp_path, name), reader_for(tmp_path, f"{name}_training")
    ((ids, mask),) = ours(tmp_path, name, messages, None)
    theirs = marked.apply_chat_template(messages, return_assistant_tokens_mask=True)
    expected = [
        run.rstrip() for run in counted_runs(marked, theirs["input_ids"], np.array(theirs["assistant_masks"], bool))
    ]
    ending = NEXT_TOKENS.get(name, [""])[0]
    assert counted_runs(reader, ids, mask) == [run.removesuffix(ending) + ending for run in expected]
    ((own_ids, own_mask),) = ours(tmp_path, f"{name}_training", messages, None)
    assert [run.rstrip() for run in counted_runs(marked, own_ids, own_mask)] == counted_runs(reader, ids, mask)


@pytest.mark.parametrize("name", [name for name, can in FAMILIES.items() if can != "rt"])
def test_a_template_that_cannot_show_reasoning_or_tools_refuses_them(tmp_path, name):
    reader_for(tmp_path, name)
    with pytest.raises(SpecError, match="leaves out the reasoning"):
        ours(tmp_path, name, exchange(0, thinks=True, calls=0), None)
    if "t" not in FAMILIES[name]:
        with pytest.raises(SpecError, match=r"the chat template (leaves out|fails)"):
            ours(tmp_path, name, exchange(0, thinks=False, calls=1), TOOLS)


@pytest.mark.parametrize(
    ("name", "ends"),
    [
        ("gemma4_v5", ("<turn|>", "<|tool_response>")),
        ("glm4moe", ("<|user|>", "<|observation|>")),
        ("gptoss", ("<|return|>", "<|call|>")),
        ("phi3", ("<|end|>", "")),
        ("qwen3", ("<|im_end|>", "<|im_end|>")),
    ],
)
def test_the_tokens_at_which_generation_stops(name, ends):
    jinja = template_of(name)
    template = ChatTemplate(jinja, {"bos_token": "<bos>", "eos_token": "<eos>"}, ["<eos>", *re.findall(MARKER, jinja)])
    assert (template.closing(), template.call_end_token()) == ends
