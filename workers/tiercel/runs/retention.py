"""Which checkpoint a run resumes, and which it removes."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import NamedTuple, cast

from tiercel.checkpoints.format import Checkpoint, Mark, mark_file
from tiercel.errors import Damaged, InputError, RunFailed
from tiercel.runs.events import Summary
from tiercel.runs.folder import RunFolder, identity, stands
from tiercel.runs.writer import EventWriter
from tiercel.spec.job import JobSpec
from tiercel.storage import Place

Damage = dict[tuple[int, int], str]  # the reason, by a checkpoint's attempt and step


def newest_usable(
    folder: RunFolder, summary: Summary, known: Mapping[tuple[int, int], str]
) -> tuple[Checkpoint | None, Damage]:
    """And the newer ones that are damaged. It compares sizes; the workers check the content as they load it."""
    damage: Damage = {}
    for checkpoint in reversed([save for save in folder.saves() if stands(save, summary)]):
        try:
            if (who := identity(checkpoint, summary)) not in known:
                checkpoint.read_index()
                return checkpoint, damage
            damage[who] = known[who]
        except Damaged as error:
            damage[who] = error.reason
    if damage or 0 < summary.first_saved < (summary.spike["from_step"] if summary.spike else float("inf")):
        faults = "; ".join(f"step {step}: {reason}" for (_, step), reason in damage.items())
        state = f"damaged ({faults})" if faults else "gone (none is left)"
        raise RunFailed(f"every checkpoint in {folder} is {state}; restore one, or use a new run folder")
    return None, damage


def resumed_step(folder: RunFolder) -> int:
    checkpoint, _ = newest_usable(folder, folder.events.summary(), {})
    return checkpoint.step if checkpoint else 0


def _milestones(spec: JobSpec) -> list[tuple[int, str]]:
    return [*spec.phase_schedule.milestones(), (spec.total_steps, "run_end")]


def last_healthy(standing: Sequence[Checkpoint], summary: Summary) -> int | None:
    """Give the step of the newest checkpoint whose weights have been seen to do well."""
    return max({save.step for save in standing}.intersection(summary.healthy), default=None)


def _best(steps: Sequence[int], summary: Summary) -> list[int]:
    """Give the step with the lowest `val_loss`, for each held-out set that the run has had."""
    scored = sorted((loss, -step, val_set or "") for step, loss, val_set in summary.val_losses if step in steps)
    return list({val_set: -step for _, step, val_set in reversed(scored)}.values())


def reasons_to_keep(standing: Sequence[Checkpoint], spec: JobSpec, summary: Summary) -> dict[int, list[str]]:
    """Say why each checkpoint is kept, by its step. `standing` is oldest first."""
    steps = [save.step for save in standing]
    regular = [save.step for save in standing if "timed" not in save.marks]
    before_spikes = {steps[at - 1] for at in (bisect_left(steps, spike) for spike in summary.spikes) if at}
    found = [
        *((save.step, mark) for save in standing for mark in sorted(save.marks - {"timed"})),
        *_milestones(spec),
        *((step, "before_spike") for step in before_spikes),
        *((step, "best") for step in _best(steps, summary)),
        (last_healthy(standing, summary), "healthy"),
        *((step, "recent") for step in regular[-spec.train.keep_checkpoints :]),
        (max(set(steps) - set(regular), default=None), "timed"),
    ]
    reasons: dict[int, list[str]] = {step: [] for step in steps}
    for step, reason in dict.fromkeys(found):
        if step in reasons:
            reasons[step].append(reason)
    return reasons


def keep_through_change(folder: RunFolder, earlier: JobSpec, spec: JobSpec, *, may_keep_fewer: bool) -> None:
    """Mark the checkpoints that the earlier spec kept and the new one would not, so that a resume removes none."""
    standing, lost = folder.checkpoints(), set(_milestones(earlier)) - set(_milestones(spec))
    if spec.train.keep_checkpoints < earlier.train.keep_checkpoints and not may_keep_fewer:
        regular = [save.step for save in standing if "timed" not in save.marks]
        lost |= {(step, "earlier_setting") for step in regular[-earlier.train.keep_checkpoints :]}
    for save in standing:
        for reason in {reason for step, reason in lost if step == save.step} - save.marks:
            mark_file(save.folder, save.attempt, cast(Mark, reason)).write(b"")


def assess_earlier_checkpoints(folder: RunFolder, events: EventWriter) -> None:
    """Record the `val_loss` of the checkpoints that an earlier release saved, so that the best of them is kept."""
    steps = set(folder.checkpoint_steps())
    for record in folder.events.newest_metrics(min(steps)) if steps else ():
        if record["step"] in steps and record.get("val_loss") is not None:
            events.append("assessed", step=record["step"], val_loss=record["val_loss"], val_set=record.get("val_set"))


class Kept(NamedTuple):
    step: int
    consumed_samples: int
    bytes: int
    time: float
    path: str
    pinned: bool
    reasons: list[str]  # none: it goes at the next save


def listing(folder: RunFolder, spec: JobSpec) -> list[Kept]:
    """Oldest first."""
    saves, phase_schedule = folder.checkpoints(), spec.phase_schedule
    reasons = reasons_to_keep(saves, spec, folder.events.summary())
    return [
        Kept(
            save.step,
            phase_schedule.after(save.step).samples,
            sum(file.size for file in save.without_marks),
            max(file.time for file in save.without_marks),
            str(save.folder),
            "pinned" in save.marks,
            reasons[save.step],
        )
        for save in saves
    ]


def prune(folder: RunFolder, events: EventWriter, spec: JobSpec, *, keeps_all: bool = False) -> None:
    """Remove what there is no reason to keep, and what was abandoned. A damaged one stays for its owner to look at.

    The log hears first. So a driver that has been replaced removes only what its successor counts as gone, and
    whoever pins or reads a checkpoint either sees that it is going, or is seen.
    """
    saves, summary = folder.saves(), events.flush()
    standing = [save for save in saves if stands(save, summary)]
    reasons = reasons_to_keep(standing, spec, summary)
    spared = {identity(save, summary) for save in standing if keeps_all or reasons[save.step]}
    doomed = [
        save
        for save in saves
        if identity(save, summary) not in spared
        and not save.is_protected
        and (save in standing or identity(save, summary) not in summary.damaged)
        and (save.is_committed or save.attempt != summary.attempt)  # or it is being written
    ]
    if doomed or summary.pruning:
        events.append("pruning", checkpoints=[identity(save, summary) for save in doomed])
        events.flush()
        protected = {save.index_file for save in folder.saves() if save.is_protected}
        doomed = [save for save in doomed if save.index_file not in protected]
        for save in doomed:
            save.remove()
        events.append("pruned", steps=[save.step for save in doomed if save in standing])


def remove_on_request(folder: RunFolder, step: int | None = None) -> list[int]:
    """Remove one checkpoint, or all but the newest and those that are pinned or in use. Give their steps."""
    standing = folder.checkpoints()
    if step is None:
        doomed = [save for save in standing[:-1] if not save.is_protected]
    elif "pinned" in (doomed := [folder.checkpoint(step)])[0].marks:
        raise InputError(
            f"the checkpoint of step {step} is pinned; take the pin out first, with `tiercel pin --remove`"
        )
    elif doomed[0].is_protected:
        raise InputError(f"the checkpoint of step {step} is being exported or branched; try again when that is done")
    # A driver would go back to the newest after a failure, so that one goes only while there is none.
    with folder.writing() if standing and standing[-1].step == step else nullcontext():
        for save in doomed:
            save.remove()
    return [save.step for save in doomed]


def pinned_steps(folder: RunFolder) -> list[int]:
    """Also of checkpoints that a rewind has abandoned."""
    return [save.step for save in folder.saves() if save.is_committed and "pinned" in save.marks]


def _pin_file(save: Checkpoint) -> Place:
    return mark_file(save.folder, save.attempt, "pinned")


def pin(folder: RunFolder, step: int) -> None:
    """Anyone may, also while the run's driver prunes."""
    (file := _pin_file(folder.checkpoint(step))).write(b"")
    try:
        folder.checkpoint(step)
    except InputError:
        file.delete()
        raise


def unpin(folder: RunFolder, step: int) -> None:
    """Also one that a rewind has abandoned."""
    if not (saves := [save for save in folder.saves() if save.step == step]):
        folder.checkpoint(step)
    for save in saves:
        _pin_file(save).delete()


def remove_unfinished(folder: RunFolder, attempt: int) -> None:
    """Of the caller's own attempt, once its workers have gone. On a full disk this makes room for the reason."""
    for save in folder.saves():
        if save.attempt == attempt and not save.is_committed:
            save.remove()
