"""The `optimizer` section, and the learning rate as a pure function of the step."""

import math
from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field

from tiercel.spec.errors import Problem, problem
from tiercel.spec.section import Count, NonNegative, Number, Positive, Section, rule

Beta = Annotated[Number, Field(lt=1)]


class OptimizerSpec(Section):
    lr: Positive = 3e-4
    """The peak."""
    min_lr: Number | None = None
    """The floor. Null: `lr` / 10."""
    warmup_steps: NonNegative = 0
    """Step s uses s / `warmup_steps` of `lr`. Elsewhere: `--lr-warmup-iters`."""
    decay: Literal["cosine", "linear", "wsd", "constant"] = "cosine"
    """Or `linear`, `wsd`, `constant`. Elsewhere: `--lr-decay-style`."""
    lr_decay_steps: Count | None = None
    """The step that reaches `min_lr`; not under `constant`. Null: the last. Elsewhere: `--lr-decay-iters`."""
    wsd_decay_steps: Count | None = None
    """Required under `wsd`: how many steps before that one decay, linearly. Elsewhere: `--lr-wsd-decay-iters`."""
    weight_decay: Number = 0.1
    """Of dense projections (routers and experts too) and convolution taps only."""
    betas: tuple[Beta, Beta] = (0.9, 0.95)
    """Adam's. Elsewhere: `--adam-beta1`, `--adam-beta2`."""
    eps: Positive = 1e-8
    """Adam's. Elsewhere: `--adam-eps`."""
    clip_grad: Number | None = 1.0
    """The largest gradient norm; null or 0: no clipping. Elsewhere: NeMo `gradient_clip_val`."""

    def learning_rate(self, step: int, total_steps: int) -> float:
        """The rate that `step`, counted from 1, uses."""
        if step <= self.warmup_steps:
            return self.lr * (step / self.warmup_steps)
        end = self.lr_decay_steps or total_steps
        start = end - self.wsd_decay_steps if self.wsd_decay_steps else self.warmup_steps
        if self.decay == "constant" or step <= start:
            return self.lr
        floor = self.lr / 10 if self.min_lr is None else self.min_lr
        if step >= end:
            return floor
        progress = (step - start) / (end - start)
        remaining = (1 + math.cos(math.pi * progress)) / 2 if self.decay == "cosine" else 1 - progress
        return floor + (self.lr - floor) * remaining

    def check_length(self, total_steps: int) -> Iterator[Problem]:
        end = self.lr_decay_steps or total_steps
        if self.wsd_decay_steps and self.warmup_steps + self.wsd_decay_steps > end:
            yield problem(
                "optimizer.wsd_decay_steps",
                f"{self.warmup_steps} warm-up steps and {self.wsd_decay_steps} decay steps do not fit "
                f"before step {end}; shorten one, or lengthen the run",
            )

    @rule
    def _floor_is_below_the_peak(self) -> Iterator[Problem]:
        if self.min_lr is not None and self.min_lr > self.lr:
            yield problem("min_lr", f"{self.min_lr} must be at most lr {self.lr}")

    @rule
    def _wsd_has_its_length(self) -> Iterator[Problem]:
        if self.decay == "wsd" and not self.wsd_decay_steps:
            yield problem("wsd_decay_steps", "decay: wsd needs the number of steps that decay")
        if self.decay != "wsd" and self.wsd_decay_steps:
            yield problem("wsd_decay_steps", f"has no effect under decay: {self.decay}; set decay: wsd")

    @rule
    def _decay_ends_after_the_warmup(self) -> Iterator[Problem]:
        if self.lr_decay_steps and self.decay == "constant":
            yield problem("lr_decay_steps", "has no effect under decay: constant; remove it")
        elif self.lr_decay_steps and self.lr_decay_steps <= self.warmup_steps:
            yield problem("lr_decay_steps", f"must be greater than warmup_steps {self.warmup_steps}")
