"""Whether a learning rate carries across sizes: `python -m benchmarks.transfer FOLDER TRAIN VALIDATION`.

The smallest model's best learning rate is found in factors of two, on the mean of three seeds. Each larger model then
starts from it, and goes on to its own best. It passes if the small model's learning rate costs it under 0.01 of loss.
The control has no base keys, and tries that learning rate and a quarter of it, so its cost is a lower bound.
"""

from collections.abc import Callable
from functools import cache, partial
from statistics import mean

from benchmarks.machine import heading, row
from benchmarks.novels import Bench, command_line, final

# The optimizer, the model's other keys, and the widths and depths, with the base first.
PARTS = {
    "adamw": ("adamw", {}, [(64, 3), (64, 12), (512, 3), (512, 12)]),
    "muon": ("muon", {}, [(64, 3), (256, 6)]),
    "hybrid-with-experts": ("muon", {"preset": "hybrid-100m"}, [(64, 4), (192, 8)]),
}
HEAD, STEPS, FIRST_LR, SEEDS, PASS_MARK = 32, 200, 8e-3, (1, 2, 3), 0.01


@cache
def loss(bench: Bench, part: str, size: tuple[int, int], lr: float, *, has_base: bool, seed: int = SEEDS[0]) -> float:
    (optimizer, keys, (base, *_)), (width, depth) = PARTS[part], size
    model = {**keys, "hidden_size": width, "num_layers": depth, "num_attention_heads": width // HEAD}
    document = {
        "seed": seed,
        "model": model | ({"base_width": base[0], "base_depth": base[1]} if has_base else {}),
        "moe": {"num_experts": 4, "ffn_hidden_size": width} if "experts" in part else None,
        "batch": {"seq_length": 128, "micro_batch_size": 8, "global_batch_size": 8},
        "optimizer": {"name": optimizer, "lr": lr, "warmup_steps": STEPS // 10, "decay": "linear", "min_lr": 0},
        "train": {"max_steps": STEPS, "val_every": STEPS, "on_divergence": "continue", "exact": False},
    }
    return final(bench.run(f"{part}-{width}x{depth}-{'base' if has_base else 'plain'}-{lr:g}-{seed}", document))


def descend(score: Callable[[float], float], lr: float) -> dict[float, float]:
    """Halve or double the learning rate until neither helps. Give the loss at each that was tried."""
    tried: dict[float, float] = {}
    while True:
        tried |= {each: score(each) for each in (lr, lr / 2, lr * 2)}
        if (best := min(tried, key=tried.__getitem__)) == lr:
            return dict(sorted(tried.items()))
        lr = best


def listed(tried: dict[float, float]) -> str:
    return ", ".join(f"{lr:g}: {value:.3f}" for lr, value in tried.items())


def transfer(bench: Bench, part: str) -> None:
    base, *larger = PARTS[part][2]
    at_base = descend(lambda lr: mean(loss(bench, part, base, lr, has_base=False, seed=s) for s in SEEDS), FIRST_LR)
    lr = min(at_base, key=at_base.__getitem__)
    heading(part, "Rules", "Loss by learning rate", f"Cost of {lr:g}", f"Under {PASS_MARK}")
    row("{} by {}".format(*base), "", listed(at_base), "", "")
    for size in larger:
        scaled = descend(partial(loss, bench, part, size, has_base=True), lr)
        plain = {each: loss(bench, part, size, each, has_base=False) for each in (lr / 4, lr)}
        for rules, tried in (("base keys", scaled), ("plain", plain)):
            cost = tried[lr] - min(tried.values())
            row("{} by {}".format(*size), rules, listed(tried), f"{cost:.3f}", "yes" if cost < PASS_MARK else "no")


if __name__ == "__main__":
    bench, parts = command_line(__doc__, *PARTS)
    for part in parts:
        transfer(bench, part)
