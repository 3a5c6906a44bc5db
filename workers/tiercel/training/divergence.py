"""Finds a run that has diverged. It sees only losses, so every rank and every repeat of a job decides alike.

A high loss alone may be the data's. So before a run counts as diverged, the model is given the last batch on which it
did well. If it is still good at that batch, the data has changed and the model is sound.
"""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

_WINDOW = 16  # steps, over which the loss is averaged
_LEAST_MARGIN = 0.5  # nats
_LOST_SHARE = 1 / 3  # of what has been learnt. A collapse to the tokens' frequencies loses about half
_CALM_SHARE = 1 / 3  # of the margin
_SHORTEST_PATIENCE, _LONGEST_PATIENCE, _PATIENCE_SHARE = 30, 200, 0.1  # steps; and of the steps so far

# Gives the model's present loss on the batch of an earlier step, or None if that batch cannot be read.
Replay = Callable[[int], float | None]


class Divergence(NamedTuple):
    from_step: int  # since which the loss has been too high
    loss: float  # of the newest step
    level: float  # that it had before
    uniform: float  # the loss of a uniform guess
    replayed: tuple[int, float, float] | None  # a step, the loss that its batch had, and the loss that it has now

    def describe(self, step: int) -> str:
        seen = []
        if self.from_step <= step:
            seen.append(f"the loss has been far above its level of {self.level:.3g} since step {self.from_step}")
            seen.append(f"is {self.loss:.3g} at step {step}")
        if self.replayed:
            earlier, then, now = self.replayed
            seen.append(f"the batch of step {earlier}, whose loss was {then:.3g}, now gets {now:.3g}")
        return f"the run has diverged: {', '.join(seen)} (a uniform guess gets {self.uniform:.3g})"


@dataclass
class _State:
    start: float | None = None  # the loss before any update on this data, or a uniform guess's if that is higher
    level: float = 0.0  # of the mean loss: the lowest so far, or on sorted data the recent one
    recent: list[float] = field(default_factory=list)
    calm: tuple[int, float] | None = None  # the last step whose loss was near the level, and that loss
    raised_since: int | None = None


class DivergenceDetector:
    def __init__(self, vocabulary: int, *, is_shuffled: bool) -> None:
        self._uniform, self._is_shuffled, self._state = math.log(vocabulary), is_shuffled, _State()

    @property
    def _margin(self) -> float:
        return max(_LEAST_MARGIN, _LOST_SHARE * (self._uniform - self._state.level))

    @property
    def _limit(self) -> float:
        """Sorted data may get harder at any step, so there only a loss worse than guessing is too high."""
        if self._is_shuffled:
            return self._state.level + self._margin
        return (self._state.start or self._uniform) + _LEAST_MARGIN

    def is_calm(self, loss: float) -> bool:
        """Tell whether a loss is near the level, which shows that the weights behind it are healthy."""
        state = self._state
        return state.start is not None and loss <= min(state.level, state.start) + _CALM_SHARE * self._margin

    def begin_phase(self, loss: float, *, has_other_data: bool) -> None:
        """Start afresh if a phase has other data, or its first loss shows that its settings move the level."""
        state = self._state
        if state.raised_since is not None:  # the rise is the model's, and began before
            state.level = max(state.level, self._uniform) if has_other_data else state.level
        elif has_other_data or not self.is_calm(loss):
            self._state = _State()

    def observe(self, step: int, loss: float, replay: Replay, *, ends_phase: bool, ends_run: bool) -> Divergence | None:
        """Take a step's loss, after its update. A run's last update is always checked, as no later loss shows it."""
        state = self._state
        if math.isfinite(loss):
            self._add(step, loss)
        if state.calm is None:
            return None
        since = state.raised_since
        patience = min(max(_SHORTEST_PATIENCE, _PATIENCE_SHARE * step), _LONGEST_PATIENCE)
        is_due = ends_run or (since is not None and step - since + 1 >= patience)
        if not (is_due or (since is not None and ends_phase)):
            return None
        now = replay(state.calm[0])
        if now is not None and now <= self._limit:
            state.raised_since = None
            return None
        if not is_due or (now is None and since is None):
            return None
        replayed = None if now is None else (*state.calm, now)
        return Divergence(since or step + 1, loss, min(state.level, state.calm[1]), self._uniform, replayed)

    def _add(self, step: int, loss: float) -> None:
        state = self._state
        if state.start is None:
            state.start, state.level = max(loss, self._uniform), loss
        if loss > self._limit:
            state.raised_since = state.raised_since or step
            return
        state.raised_since, state.recent = None, [*state.recent, loss][-_WINDOW:]
        if self.is_calm(loss):
            state.calm = step, loss
        state.level = min(state.level, fmean(state.recent)) if self._is_shuffled else fmean(state.recent)

    def state_dict(self) -> dict[str, Any]:
        return asdict(self._state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._state = _State(**state)
