"""Which checkpoint a run resumes, and which it removes."""

from collections.abc import Mapping

from tiercel.runs.checkpoints import Checkpoint
from tiercel.runs.events import Summary
from tiercel.runs.failures import Damaged, RunFailed
from tiercel.runs.folder import RunFolder, identity, stands
from tiercel.runs.writer import EventWriter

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


def prune(folder: RunFolder, events: EventWriter, keep: int | None) -> None:
    """Remove all but the newest `keep`, and what was abandoned. A damaged one stays for its owner to look at.

    The log hears first. So a driver that has been replaced removes only what its successor counts as gone.
    """
    saves, summary = folder.saves(), events.flush()
    standing = [save for save in saves if stands(save, summary)]
    spared = standing[-keep:] if keep else standing
    doomed = [
        save
        for save in saves
        if save not in spared
        and (save in standing or identity(save, summary) not in summary.damaged)
        and (save.is_committed or save.attempt != summary.attempt)  # or it is being written
    ]
    if doomed:
        events.append("pruning", checkpoints=[identity(save, summary) for save in doomed])
        events.flush()
        for save in doomed:
            save.remove()
        events.append("pruned", steps=[save.step for save in doomed if save in standing])


def remove_unfinished(folder: RunFolder, attempt: int) -> None:
    """Of the caller's own attempt, once its workers have gone. On a full disk this makes room for the reason."""
    for save in folder.saves():
        if save.attempt == attempt and not save.is_committed:
            save.remove()
