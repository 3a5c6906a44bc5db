"""Induction heads (De et al., arXiv 2402.19427, section 6.2): `python examples/induction_heads.py FOLDER`.

Random letters hold one mark. When the mark comes again at the end, the answer is the letter that followed it. Hawk,
Griffin and a Transformer learn that from puzzles of up to 256 tokens, and are then given longer ones. Needs matplotlib.
"""

import json
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import matplotlib.pyplot as plt
import torch

import tiercel

LETTERS, MARK = "abcdefghijklmno", "#"
TRAINED_LENGTH, TESTED_LENGTHS, PUZZLES = 256, (64, 256, 1024, 4096, 16384), 100
BLOCKS = {
    "Hawk": ["recurrent"],
    "Griffin": ["recurrent", "recurrent", "attention"],
    "Transformer": ["global_attention"],
}
RATES = {"Hawk": 1e-2, "Griffin": 1e-2, "Transformer": 2e-3}  # at 1e-2 the Transformer forgets its first lesson
# Each length, and its last step. A sample holds many short puzzles, whose answers soon end the first plateau.
LESSONS = {16: 150, 64: 200, TRAINED_LENGTH: 1700}
BATCH = 8


def puzzle(length, chance):
    tokens = chance.choices(LETTERS, k=length)
    marked = chance.randrange(length - 2)
    tokens[marked] = tokens[-1] = MARK
    return {"prompt": "".join(tokens), "completion": tokens[marked + 1]}


def write_lessons(folder):
    """Gives a phase for each. No puzzle is seen twice."""
    phases, chance, done = [], random.Random(0), 0
    for length, last_step in LESSONS.items():
        count = (last_step - done) * BATCH * TRAINED_LENGTH // length * 11 // 10
        lines = (json.dumps(puzzle(length, chance)) + "\n" for _ in range(count))
        (folder / f"{length}.jsonl").write_text("".join(lines))
        phases.append(
            {"until_step": last_step, "data": {"sources": [{"path": f"{length}.jsonl", "kind": "completion"}]}}
        )
        done = last_step
    return [*phases[:-1], {"data": phases[-1]["data"]}]


def train(folder, name, phases):
    spec = {
        "name": name,
        "model": {
            "num_layers": 5,
            "hidden_size": 64,
            "num_attention_heads": 2,
            "window_size": 128,
            "block_pattern": BLOCKS[name],
        },
        "batch": {"seq_length": TRAINED_LENGTH + 1, "micro_batch_size": BATCH, "global_batch_size": BATCH},
        "data": phases[-1]["data"],
        # The gates must go on closing when the loss is all but gone. A usual eps or weight decay would stop them.
        "optimizer": {"lr": RATES[name], "warmup_steps": 50, "eps": 1e-16, "weight_decay": 0.02},
        "train": {"max_steps": LESSONS[TRAINED_LENGTH], "val_every": 250, "val_samples": 64},
        "phases": phases,
    }
    (spec_file := folder / f"{name}.json").write_text(json.dumps(spec, indent=2))
    command = ["train", spec_file, "--run-dir", folder / name, "--no-ray"]
    subprocess.run([sys.executable, "-m", "tiercel_service", *command], check=True)


@torch.no_grad()
def accuracy(model, length):
    chance = random.Random(length)
    puzzles = [puzzle(length, chance) for _ in range(PUZZLES)]
    answers = [model(torch.tensor([list(each["prompt"].encode())]))[0, -1].argmax() for each in puzzles]
    return sum(chr(answer) == each["completion"] for answer, each in zip(answers, puzzles, strict=True)) / PUZZLES


def accuracies(model):
    """A model that mostly fails is given nothing longer, which for a Transformer would take long."""
    found = {}
    for length in TESTED_LENGTHS:
        found[length] = accuracy(model, length)
        if found[length] < 0.5:
            break
    return found


def plot(found, file):
    _, axes = plt.subplots(figsize=(6, 3.2), layout="constrained")
    for (name, values), marker in zip(found.items(), "os^", strict=True):
        axes.plot(values.keys(), values.values(), marker=marker, label=name)
    axes.axvline(TRAINED_LENGTH, color="grey", linestyle="--", label="Longest in training")
    axes.axhline(1 / len(LETTERS), color="grey", linestyle=":", label="Chance")
    axes.set(xscale="log", xlabel="Tokens in a puzzle", ylabel="Accuracy", ylim=(0, 1.05))
    axes.set_xticks(TESTED_LENGTHS, [f"{length:,}" for length in TESTED_LENGTHS])
    axes.minorticks_off()
    axes.legend(loc="center left")
    plt.savefig(file)


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    phases, found = write_lessons(folder), {}
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda name: train(folder, name, phases), BLOCKS))
    for name in BLOCKS:
        found[name] = accuracies(tiercel.load(folder / name))
        print(name, *(f"{length:,}: {value:.0%}" for length, value in found[name].items()))
    plot(found, folder / "induction_heads.png")


if __name__ == "__main__":
    main(Path(sys.argv[1] if sys.argv[1:] else "runs/induction-heads"))
