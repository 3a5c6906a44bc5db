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
    min_lr: Number | None = None
    warmup_steps: NonNegative = 0
    decay: Literal["cosine", "linear", "wsd", "constant"] = "cosine"
    lr_decay_steps: Count | None = None
    wsd_decay_steps: Count | None = None
    weight_decay: Number = 0.1
    betas: tuple[Beta, Beta] = (0.9, 0.95)
    eps: Positive = 1e-8
    clip_grad: Number | None = 1.0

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
