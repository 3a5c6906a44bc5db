"""The learning rate. NeMo counts steps from 0 and Tiercel from 1, so each corner of the curve is one later here."""

from typing import Any

from tiercel.nemo.conversion import Conversion

_SCHED = "model.optim.sched"
_DECAYS = {
    "CosineAnnealing": "cosine",
    **dict.fromkeys(("WarmupAnnealing", "PolynomialDecayAnnealing"), "linear"),
    "PolynomialHoldDecayAnnealing": "wsd",
    **dict.fromkeys(("WarmupPolicy", "WarmupHoldPolicy"), "constant"),
}
_HOLDING = ("WarmupHoldPolicy", "PolynomialHoldDecayAnnealing")
_SHAPE = {f"{_SCHED}.power": (1,), f"{_SCHED}.cycle": (False,)}


def convert_schedule(nemo: Conversion) -> None:
    if nemo.is_unset(f"{_SCHED}.name"):
        nemo.keys["optimizer.decay"] = "constant"
        return
    name = nemo.peek(f"{_SCHED}.name")
    nemo.require({f"{_SCHED}.name": tuple(_DECAYS)}, "choose one of those in the config")
    nemo.require(_SHAPE, "remove the key from the config")
    nemo.take_if(f"{_SCHED}.last_epoch", -1)
    nemo.carry({f"{_SCHED}.min_lr": "optimizer.min_lr"}, {f"{_SCHED}.min_lr": 0.0})
    steps = nemo.keys.get("train.max_steps", 0)
    horizon = _horizon(nemo, steps)
    warm = _length(nemo, "warmup", horizon) or 0
    curve: dict[str, Any] = {"warmup_steps": warm + 1, "decay": _DECAYS[name]}
    if horizon:
        curve |= _decay(nemo, name, warm, horizon, steps)
    elif curve["decay"] == "wsd":
        curve["decay"] = "linear"
    nemo.keys.update({f"optimizer.{key}": value for key, value in curve.items()})


def _horizon(nemo: Conversion, steps: int) -> int:
    """NeMo replaces a schedule's own length by the run's, except where O2 wraps an unsharded optimizer."""
    key = f"{_SCHED}.max_steps"
    wrapped = nemo.peek("model.megatron_amp_O2") and not nemo.keys["parallel.distributed_optimizer"]
    if (own := nemo.number(key) or 0) > 0 and (wrapped or steps in (0, own)):
        return int(nemo.take(key))
    return steps


def _length(nemo: Conversion, phase: str, horizon: int) -> int | None:
    """Given in steps, or as a share of the schedule."""
    steps, ratio = f"{_SCHED}.{phase}_steps", f"{_SCHED}.{phase}_ratio"
    if nemo.number(steps) is not None:
        return int(nemo.take(steps))
    return int(nemo.take(ratio) * horizon) if horizon and nemo.number(ratio) is not None else None


def _decay(nemo: Conversion, name: str, warm: int, horizon: int, steps: int) -> dict[str, Any]:
    decay = _DECAYS[name]
    hold = _length(nemo, "hold", horizon) if name in _HOLDING else None
    held_until = warm + (hold or 0)
    if decay == "wsd" and held_until < horizon:
        if warm and hold is None:
            nemo.differs(f"{_SCHED}.hold_steps", "unset, so NeMo's decay counts from step 0, and ours from the peak")
        return {"lr_decay_steps": horizon + 1, "wsd_decay_steps": horizon - held_until}
    if decay in ("constant", "wsd"):  # past its horizon, the rate drops to the floor at once
        last = max(warm + 1, held_until, horizon + 1)
        drop = {"decay": "wsd", "lr_decay_steps": last + 1, "wsd_decay_steps": 1}
        return drop if last < steps else {"decay": "constant"}
    at_floor = (name == "CosineAnnealing" and _length(nemo, "constant", horizon)) or 0
    if at_floor and warm:
        nemo.differs(
            f"{_SCHED}.warmup_steps",
            f"with constant steps, NeMo's step s uses (s - 1) / {warm} of lr, and Tiercel's s / {warm + 1}",
        )
    elif at_floor > horizon:
        nemo.differs(f"{_SCHED}.constant_steps", "exceeds the run, so NeMo keeps to min_lr; our first step uses lr")
    return {"lr_decay_steps": max(horizon - at_floor, warm + 1) + 1}
