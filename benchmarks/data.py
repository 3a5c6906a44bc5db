"""How soon a huge source gives a batch, how fast text becomes tokens, and how well records pack.

python -m benchmarks.data [TOKENIZER]
"""

import json
import os
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import tokenizers

from tiercel.data.token_files import TokenWriter, type_for
from tiercel.data.tokenizer import load_tokenizer

TOKENS, DOCUMENT = 10**10, 1000
TIERCEL = [sys.executable, "-m", "tiercel_service", "data"]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def measured(*arguments: object) -> tuple[float, float]:
    """A command's seconds, and the peak of its processes' resident megabytes."""
    started, peak = time.perf_counter(), 0
    command = psutil.Popen([*TIERCEL, *map(str, arguments)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while command.poll() is None:
        try:
            peak = max(peak, sum(p.memory_info().rss for p in (command, *command.children(recursive=True))))
        except psutil.Error:
            continue
        time.sleep(0.1)
    if command.returncode:
        raise SystemExit(f"{command.args} failed")
    return time.perf_counter() - started, peak / 1e6


def first_batches(folder: Path) -> None:
    with TokenWriter(folder / "sparse.idx", type_for(256_000)) as writer:
        writer._index_documents(np.arange(DOCUMENT, TOKENS + 1, DOCUMENT))
        writer.finish()
    os.truncate(folder / "sparse.bin", 4 * TOKENS)
    spec = {
        "model": {"preset": "griffin-1.3b"},
        "batch": {"seq_length": 2048, "global_batch_size": 256},
        "data": {"sources": ["sparse"]},
        "train": {"max_steps": 10**9},
    }
    sizes = ({"seq_length": 2048 >> n % 2, "global_batch_size": 256 + 4 * n} for n in range(9))
    phases = [{"until_step": 10**8 * n, "batch": batch} for n, batch in enumerate(sizes, 1)]
    for step, own in ((1, []), (10**4, []), (10**9, []), (9 * 10**8 + 1, [*phases, {}])):
        (folder / "job.json").write_text(json.dumps(spec | {"phases": own}))
        seconds, megabytes = measured("show", folder / "job.json", "--step", step, "--json")
        where = f"step {step:,}{', which opens the tenth phase,' * bool(own)} of {TOKENS:,} tokens"
        print(f"{where}: {seconds:.1f} s, {megabytes:.0f} MB", flush=True)


def preparation(folder: Path, name: str) -> None:
    code = "".join(file.read_text() for file in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
    texts = [code[at : at + 4000] for at in range(0, len(code), 4000)]
    bare = tokenizers.Tokenizer.from_str(load_tokenizer(name).definition)
    for copies in (10, 40):
        (source := folder / f"{copies}.jsonl").write_text(
            "".join(json.dumps({"text": t}) + "\n" for t in texts) * copies
        )
        started = time.perf_counter()
        for _ in range(copies):
            bare.encode_batch_fast(texts, add_special_tokens=False)
        own = time.perf_counter() - started
        seconds, megabytes = measured("prepare", source, "--tokenizer", name, "--output", folder / str(copies))
        size = copies * len(code) / 1e6
        print(
            f"{size:.0f} MB: {size / seconds:.1f} MB/s, {own / seconds:.0%} of the tokenizer alone; {megabytes:.0f} MB"
        )


def records(folder: Path) -> None:
    """Their lengths are log-normal, with a median of 90 bytes and a long tail."""
    chance, spec = np.random.default_rng(0), folder / "records.json"
    for count in (100_000, 1_000_000):
        with (source := folder / f"records-{count}.jsonl").open("w") as file:
            for number, (prompt, completion) in enumerate(chance.lognormal(3.6, 0.9, (count, 2)).astype(int)):
                print(json.dumps({"prompt": f"{number}" + "p" * prompt, "completion": "c" * completion}), file=file)
        keys = {
            "model": {"preset": "griffin-100m"},
            "batch": {"seq_length": 512},
            "data": {"sources": [{"path": source.name, "kind": "completion"}], "long_records": "drop"},
            "train": {"max_steps": 1},
        }
        spec.write_text(json.dumps(keys))
        seconds, megabytes = measured("prepare", spec, "--processes", 1)
        plan = json.loads(subprocess.check_output([*TIERCEL[:-1], "plan", spec, "--json"]))
        (share,), (size,) = plan["phases"][0]["sources"], plan["sources"]
        assert not size["estimated"]
        print(
            f"{count:,} records: {seconds:.0f} s, {megabytes:.0f} MB; {1 - share['padding']:.2%} of the positions "
            f"hold tokens, and {share['too_long']:,} records are too long"
        )


def chats(folder: Path) -> None:
    """Prepare a million turns under ChatML, as chats of one turn and of 200."""
    (folder / "chat.jinja").write_text(CHATML)
    for turns in (1, 200):
        with (source := folder / f"chats-{turns}.jsonl").open("w") as file:
            for first in range(0, 1_000_000, turns):
                texts = (
                    text for n in range(first, first + turns) for text in (f"What is twice {n}?", f"It is {2 * n}.")
                )
                messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
                print(json.dumps({"messages": messages}), file=file)
        keys = {
            "model": {"preset": "griffin-100m"},
            "batch": {"seq_length": 32768},
            "data": {"sources": [{"path": source.name, "kind": "chat"}], "chat_template": "chat.jinja"},
            "train": {"max_steps": 1},
        }
        (spec := folder / "chats.json").write_text(json.dumps(keys))
        seconds, megabytes = measured("prepare", spec, "--processes", 1)
        print(f"a million turns, {turns} to a chat: {seconds:.0f} s, {megabytes:.0f} MB", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TIERCEL_STORE"] = scratch
        first_batches(Path(scratch))
        records(Path(scratch))
        chats(Path(scratch))
        preparation(Path(scratch), sys.argv[1] if sys.argv[1:] else "openai-community/gpt2")
