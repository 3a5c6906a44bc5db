"""The `optimizer` section, and the learning rate as a pure function of the step."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import Field

from tiercel.errors import Problem, problem
from tiercel.kinds.optimizer import OptimizerKind
from tiercel.kinds.registry import optimizer_kind
from tiercel.spec.section import Count, KindName, NonNegative, Number, Options, Positive, Section, rule

Beta = Annotated[Number, Field(lt=1)]
LENGTHS = ("warmup", "lr_decay", "wsd_decay")  # each is given in steps or in tokens


class TokenCounter(NamedTuple):
    """How a run consumes tokens."""

    tokens_after: Callable[[int], int]  # so many steps
    full_step: int  # the tokens in a step of `global_batch_size`

    def steps_within(self, tokens: int) -> int:
        return bisect_right(range(min(tokens, 2**62) + 1), tokens, key=self.tokens_after) - 1


_BY_STEPS = TokenCounter(int, 1)


class Breakpoints(NamedTuple):
    """Of the schedule, in its own unit."""

    warm: int
    decay_from: int
    decay_to: int


class OptimizerSpec(Section):
    name: KindName = "adamw"
    """Or `muon`, or [an installed optimizer](extending.md)."""
    options: Options = Field(default={})
    """Its own keywords. `muon` has `momentum` (0.95) and `steps` (5)."""
    lr: Positive = 3e-4
    """The peak."""
    min_lr: Number | None = None
    """The floor. Null: `lr` / 10."""
    warmup_steps: NonNegative = 0
    """Step s uses s / `warmup_steps` of `lr`. Elsewhere: `--lr-warmup-iters`."""
    warmup_from_step: NonNegative = 0
    """The curve begins after this step. In a phase that has its own warm-up, that is the phase's start."""
    decay: Literal["cosine", "linear", "wsd", "constant"] = "cosine"
    """Or `linear`, `wsd`, `constant`. Elsewhere: `--lr-decay-style`."""
    lr_decay_steps: Count | None = None
    """The step that reaches `min_lr`; not under `constant`. Null: the last. Elsewhere: `--lr-decay-iters`."""
    wsd_decay_steps: Count | None = None
    """Required under `wsd`: how many steps before that one decay, linearly. Elsewhere: `--lr-wsd-decay-iters`."""
    decay_from: tuple[NonNegative, Positive] | None = None
    """`[step, rate]`: after that step, decay from that rate. [A change of the run's length](phases.md) sets it."""
    warmup_tokens: NonNegative | None = None
    """In place of `warmup_steps`. With any of these three, the rate follows the tokens consumed by a step's end.
    Elsewhere: `--lr-warmup-samples`."""
    lr_decay_tokens: Count | None = None
    """In place of `lr_decay_steps`. Elsewhere: `--lr-decay-samples`."""
    wsd_decay_tokens: Count | None = None
    """In place of `wsd_decay_steps`. Elsewhere: `--lr-wsd-decay-samples`."""
    lr_batch_scaling: Literal["none", "sqrt"] = "none"
    """`sqrt` multiplies the rate by the root of (the step's size / `global_batch_size`)."""
    weight_decay: Number = 0.1
    """Of dense projections (routers and experts too) and convolution taps only, under every optimizer."""
    betas: tuple[Beta, Beta] = (0.9, 0.95)
    """Adam's, also beside Muon. Elsewhere: `--adam-beta1`, `--adam-beta2`."""
    eps: Positive = 1e-8
    """The same. Elsewhere: `--adam-eps`."""
    clip_grad: Number | None = 1.0
    """The largest gradient norm; null or 0: no clipping. Elsewhere: NeMo `gradient_clip_val`."""

    @property
    def kind(self) -> OptimizerKind:
        return optimizer_kind(self)

    @property
    def _counts_tokens(self) -> bool:
        return any(getattr(self, f"{length}_tokens") is not None for length in LENGTHS)

    def _key(self, length: str) -> str | None:
        """The one of a length's two keys that is set."""
        return next((key for key in (f"{length}_tokens", f"{length}_steps") if getattr(self, key)), None)

    def _clock(self, token_counter: TokenCounter) -> TokenCounter:
        return token_counter if self._counts_tokens else _BY_STEPS

    def _corners(self, total_steps: int, clock: TokenCounter) -> Breakpoints:
        warm = clock.tokens_after(self.warmup_from_step + self.warmup_steps) + (self.warmup_tokens or 0)
        end = self.lr_decay_tokens or clock.tokens_after(self.lr_decay_steps or max(0, total_steps))
        if self.wsd_decay_steps:
            before = clock.steps_within(end) - self.wsd_decay_steps
            return Breakpoints(warm, clock.tokens_after(before) if before >= 0 else -1, end)
        return Breakpoints(warm, end - self.wsd_decay_tokens if self.wsd_decay_tokens else warm, end)

    def breakpoint_steps(self, total_steps: int, token_counter: TokenCounter) -> list[int]:
        """The last step before each bend of the curve."""
        clock = self._clock(token_counter)
        return [clock.steps_within(max(0, corner)) for corner in self._corners(total_steps, clock)]

    def learning_rate(self, step: int, total_steps: int, token_counter: TokenCounter = _BY_STEPS) -> float:
        """The rate that `step`, counted from 1, uses."""
        clock = self._clock(token_counter)
        begun = clock.tokens_after(self.warmup_from_step)
        now, breakpoints = clock.tokens_after(step), self._corners(total_steps, clock)
        if self.decay_from and step > self.decay_from[0]:
            rate = self._decayed(self.decay_from[1], now, clock.tokens_after(self.decay_from[0]), breakpoints.decay_to)
        else:
            rate = self._rate_at(now, begun, breakpoints)
        if self.lr_batch_scaling == "sqrt":
            rate *= math.sqrt(
                (token_counter.tokens_after(step) - token_counter.tokens_after(step - 1)) / token_counter.full_step
            )
        return rate

    def pinned(self, total_steps: int, token_counter: TokenCounter) -> Self:
        """The same curve, whatever becomes of the run's length and of its later batches."""
        clock = self._clock(token_counter)
        warm, start, end = self._corners(total_steps, clock)
        decays = self.decay != "constant" and end > warm
        if not self._counts_tokens:
            return self.model_copy(update={"lr_decay_steps": end if decays else None})
        lengths = {
            "warmup_tokens": warm - clock.tokens_after(self.warmup_from_step),
            "lr_decay_tokens": end if decays else None,
            "wsd_decay_tokens": end - start if self.decay == "wsd" else None,
        }
        return self.model_copy(update={"warmup_steps": 0, "lr_decay_steps": None, "wsd_decay_steps": None, **lengths})

    def _rate_at(self, now: int, begun: int, breakpoints: Breakpoints) -> float:
        warm, start, end = breakpoints
        if now <= warm:
            return self.lr * ((now - begun) / (warm - begun))
        if self.decay == "constant" or now <= start:
            return self.lr
        return self._decayed(self.lr, now, start, end)

    @property
    def floor(self) -> float:
        return self.lr / 10 if self.min_lr is None else self.min_lr

    def _decayed(self, peak: float, now: int, start: int, end: int) -> float:
        floor = min(self.floor, peak)
        if now >= end:
            return floor
        progress = (now - start) / (end - start)
        remaining = (1 + math.cos(math.pi * progress)) / 2 if self.decay == "cosine" else 1 - progress
        return floor + (peak - floor) * remaining

    def check_length(self, total_steps: int, token_counter: TokenCounter) -> Iterator[Problem]:
        warm, start, end = self._corners(total_steps, self._clock(token_counter))
        unit = "token" if self._counts_tokens else "step"
        if (key := self._key("wsd_decay")) and warm > start:
            later = f"raise {last}" if (last := self._key("lr_decay")) else "lengthen the run"
            yield problem(
                f"optimizer.{key}",
                f"{warm} warm-up {unit}s and {getattr(self, key)} decay {key.removeprefix('wsd_decay_')} do not fit "
                f"before {unit} {end}; shorten one, or {later}",
            )
        if (key := self._key("lr_decay")) and self._counts_tokens and end <= warm:
            yield problem(f"optimizer.{key}", f"ends at token {end}, within the warm-up's {warm}; raise it")

    @rule
    def _the_kind_takes_its_settings(self) -> Iterator[Problem]:
        yield from self.kind.check()

    @rule
    def _floor_is_below_the_peak(self) -> Iterator[Problem]:
        if self.min_lr is not None and self.min_lr > self.lr:
            yield problem("min_lr", f"{self.min_lr} must be at most lr {self.lr}")

    @rule
    def _a_length_has_one_unit(self) -> Iterator[Problem]:
        for length in LENGTHS:
            if getattr(self, f"{length}_steps") and getattr(self, f"{length}_tokens") is not None:
                yield problem(f"{length}_tokens", f"set this or {length}_steps, not both")

    @rule
    def _wsd_has_its_length(self) -> Iterator[Problem]:
        key = self._key("wsd_decay")
        if self.decay == "wsd" and not key:
            yield problem("wsd_decay_steps", "decay: wsd needs the number of steps that decay, or wsd_decay_tokens")
        if self.decay != "wsd" and key:
            yield problem(key, f"has no effect under decay: {self.decay}; remove it, or set decay: wsd")

    @rule
    def _decay_ends_after_the_warmup(self) -> Iterator[Problem]:
        if self.decay_from and self.decay == "constant":
            yield problem("decay_from", "has no effect under decay: constant; remove it")
        if (key := self._key("lr_decay")) and self.decay == "constant":
            yield problem(key, "has no effect under decay: constant; remove it")
        elif self.lr_decay_steps and self.lr_decay_steps <= self.warmup_from_step + self.warmup_steps:
            later = f" after step {self.warmup_from_step}" * bool(self.warmup_from_step)
            yield problem("lr_decay_steps", f"must be greater than warmup_steps {self.warmup_steps}{later}")
