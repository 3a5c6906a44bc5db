"""Whether the presets' recipe is good as it stands: `python -m benchmarks.recipe FOLDER TRAIN VALIDATION [PART...]`.

Each part trains on a BPE's tokens with the recipe, and with its learning rate halved and doubled. It passes if neither
gains 0.01 of loss. `longer` has 8 times the tokens on which the recipe was tuned, and so tests the corrections.
"""

from benchmarks.machine import heading, row
from benchmarks.novels import Bench, command_line, final
from tiercel.spec.job import JobSpec
from tiercel.spec.recipe import TUNED_ON, best_batch

SEQ_LENGTH, HEAD, VOCABULARY, PASS_MARK = 128, 32, 4096, 0.01
# The preset, its width, and the tokens.
PARTS = {
    "griffin": ("griffin-100m", 128, TUNED_ON.tokens),
    "hybrid": ("hybrid-100m", 128, TUNED_ON.tokens),
    "longer": ("griffin-100m", 64, 8 * TUNED_ON.tokens),
}


def small(bench: Bench, preset: str, width: int, depth: int, tokens: float) -> dict:
    """Give a spec that leaves the optimizer to its preset."""
    samples = round(best_batch(tokens) / SEQ_LENGTH)
    model = {"preset": preset, "hidden_size": width, "num_layers": depth, "num_attention_heads": width // HEAD}
    if preset.startswith("griffin"):
        model |= {"recurrent_width": width, "num_gate_blocks": 4}
    return {
        "seed": 1,
        "model": model,
        "batch": {"seq_length": SEQ_LENGTH, "micro_batch_size": samples, "global_batch_size": samples},
        "data": bench.data,
        "train": {"max_tokens": int(tokens), "val_every": 10**6, "val_samples": 1024, "exact": False},
    }


def compare(bench: Bench, part: str) -> None:
    preset, width, tokens = PARTS[part]
    document = small(bench, preset, width, 4, tokens)
    document["data"]["tokenizer"] = bench.tokenizer(VOCABULARY)
    recipe = JobSpec.parse(document).model_dump(mode="json")

    def loss(**changed: float) -> float:
        optimizer = recipe["optimizer"] | changed
        name = f"recipe-{part}-{optimizer['lr']:g}"
        return final(bench.run(name, recipe | {"optimizer": optimizer, "workers": {"accelerator": "cpu"}}))

    lr = recipe["optimizer"]["lr"]
    own, half, twice = loss(), loss(lr=lr / 2), loss(lr=2 * lr)
    plain = final(bench.run(f"recipe-{part}-plain", document | {"optimizer": {"lr": 3e-4}}))
    losses = (f"{each:.3f}" for each in (own, half, twice, plain))
    row(part, f"{lr:g}", *losses, "yes" if own - min(half, twice) < PASS_MARK else "no")


if __name__ == "__main__":
    bench, parts = command_line(__doc__, *PARTS)
    heading("Part", "Learning rate", "Loss", "At half", "At twice", "With the spec's plain defaults", "Passes")
    for part in parts:
        compare(bench, part)
