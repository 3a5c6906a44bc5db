import json

import tokenizers

TEMPLATE = (
    "{% for message in messages %}<turn>{{ message.role }}\n{{ message.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)


def jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def chat(*texts):
    return {"messages": [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]}


def sums(count):
    """Whose prompts and answers differ in length."""
    return [{"prompt": f"{n % 7}+{n}=", "completion": f"{n % 7 + n}" + "!" * (n * n % 11)} for n in range(count)]


def source(path, kind, key="sources"):
    return f"data.{key}=[{{path: {path}, kind: {kind}}}]"


def for_chats(tokenizer, folder, template=TEMPLATE):
    built = tokenizers.Tokenizer.from_file(str(tokenizer))
    built.add_special_tokens(["<turn>", "<end>"])
    folder.mkdir()
    built.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    return folder


def questions(count):
    """Choices have unequal lengths, and some contexts end in a space or are empty."""
    return [
        {
            "context": ["", f"{n} times 2 is", f"{n % 9} times {n} is "][n and 1 + n % 2],
            "choices": [" " * (1 - n % 2) + text for text in (f"{2 * n}.", f"{n * n}", "times", f"{n % 4}.\n")],
            "answer": n % 4,
        }
        for n in range(count)
    ]
