"""Which checkpoint a run resumes, and which it removes."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tiercel.runs.checkpoints import Checkpoint, mark_file
from tiercel.runs.events import Summary
from tiercel.runs.failures import Damaged, RunFailed
from tiercel.runs.folder import RunFolder, identity, stands
from tiercel.runs.writer import EventWriter
from tiercel.spec.errors import InputError
from tiercel.spec.job import JobSpec
from tiercel.stores import Place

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
        faults = "; ".join(f"step {step}: {reason}" for (_, step), reason in damage.items()) or "none is left"
        raise RunFailed(f"every checkpoint in {folder} is damaged ({faults}); restore one, or use a new run folder")
    return None, damage


def resumed_step(folder: RunFolder) -> int:
    checkpoint, _ = newest_usable(folder, folder.events.summary(), {})
    return checkpoint.step if checkpoint else 0


def reasons_to_keep(standing: Sequence[Checkpoint], spec: JobSpec) -> dict[int, list[str]]:
    """By step. `standing` is oldest first."""
    milestones = list(spec.course.milestones())
    timed = [save.step for save in standing if "timed" in save.marks]
    recent = [save.step for save in standing if "timed" not in save.marks][-spec.train.keep_checkpoints :]
    return {
        save.step: [
            *sorted(save.marks - {"timed"}),
            *dict.fromkeys(reason for step, reason in milestones if step == save.step),
            *["recent"] * (save.step in recent),
            *["timed"] * (save.step in timed[-1:]),
        ]
        for save in standing
    }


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
    saves, course = folder.checkpoints(), spec.course
    reasons = reasons_to_keep(saves, spec)
    return [
        Kept(
            save.step,
            course.after(save.step).samples,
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
    whoever pins a checkpoint either sees that it is going, or is seen.
    """
    saves, summary = folder.saves(), events.flush()
    standing = [save for save in saves if stands(save, summary)]
    reasons = reasons_to_keep(standing, spec)
    spared = {identity(save, summary) for save in standing if keeps_all or reasons[save.step]}
    doomed = [
        save
        for save in saves
        if identity(save, summary) not in spared
        and not (save.is_committed and "pinned" in save.marks)
        and (save in standing or identity(save, summary) not in summary.damaged)
        and (save.is_committed or save.attempt != summary.attempt)  # or it is being written
    ]
    if doomed or summary.pruning:
        events.append("pruning", checkpoints=[identity(save, summary) for save in doomed])
        events.flush()
        doomed = [save for save in doomed if not (save.is_committed and _pin_file(save).has_appeared())]
        for save in doomed:
            save.remove()
        events.append("pruned", steps=[save.step for save in doomed if save in standing])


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
