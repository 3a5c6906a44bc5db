"""A new run folder that starts from another's checkpoint, and needs nothing of that folder afterwards."""

from bisect import bisect_left
from itertools import takewhile

from tiercel.errors import InputError
from tiercel.runs import names
from tiercel.runs.events import Summary
from tiercel.runs.folder import RunFolder, identity
from tiercel.runs.log import EventLog, parse
from tiercel.runs.manifest import Manifest, Origin, PreparedData, by_source
from tiercel.runs.packing import LogPacker
from tiercel.spec.job import JobSpec
from tiercel.spec.listed import ROLES, data_by_phase, listed_sources


def _inherit_log(parent: EventLog, summary: Summary, step: int, child: EventLog) -> LogPacker:
    """Up to that step. Sealed packs are linked or copied within the store, and never read."""
    since = max((attempt for attempt, kept in summary.rewinds if kept < step), default=0)

    def has_the_step(so_far: Summary) -> bool:
        return so_far.recorded[0] >= since and so_far.recorded[1] >= step

    sealed = parent.sealed()
    before = sealed[: bisect_left(sealed, True, key=lambda pack: has_the_step(parent.digest(pack)[0]))]
    copies = [(pack.place, child.run / names.EVENTS / pack.place.name) for pack in before]
    copies += [(parent.summary_file(p.start, p.end), child.summary_file(p.start, p.end)) for p in before]
    list(child.run.each(lambda pair: pair[0].copy_to(pair[1]), copies))

    packer = LogPacker(child, before[-1] if before else None)
    for line in parent.lines(packer.start):
        if has_the_step(packer.summary) and (line.isspace() or parse(line)[0] != "spike"):
            break
        packer.add(line)
        if packer.is_full:
            packer.write()
    return packer


def _clear_earlier_try(child: RunFolder, log: EventLog) -> None:
    """A driver's first segment is never packed away, so a folder without one has never been a run."""
    if any(not piece.is_pack for piece in log.pieces()):
        raise InputError(f"{child} holds the remains of another run; delete it, or use a new run folder")
    for name in (names.EVENTS, names.SUMMARIES):
        (child.place / name).delete_all()


def _inherited_data(manifest: Manifest, spec: JobSpec) -> PreparedData:
    """As far as the parent knows the branch's sources. Its first start fills in the rest."""
    found: PreparedData = {}
    for role in ROLES:
        known = by_source(manifest.spec, manifest.data, role)
        keys = takewhile(known.__contains__, (each.key for each in listed_sources(spec, role)))
        found[role] = [known[key] for key in keys]
    return found


def create_branch(
    parent: RunFolder, step: int, child: RunFolder, spec: JobSpec, data: PreparedData | None = None
) -> int:
    """Gives the attempt that the inherited curve ends with. It is marked last, so a crash leaves no run."""
    log = EventLog(child.place)
    _clear_earlier_try(child, log)
    target = child.checkpoint_folder(step)
    with parent.reading_checkpoint(step) as checkpoint:
        summary = parent.events.summary()
        try:
            list(target.each(lambda file: file.place.copy_to(target / file.place.name), checkpoint.without_marks))
        except FileNotFoundError as error:
            raise InputError(f"cannot copy the checkpoint of step {step} ({error}); it has just been deleted") from None
    if parent.tokenizer_file.exists():
        parent.tokenizer_file.copy_to(child.tokenizer_file)

    packer, manifest = _inherit_log(parent.events, summary, step, log), parent.read_manifest()
    for held_out in manifest.held_out:
        child.keep_held_out(parent.held_out_index(held_out.pair))
    attempt = max(packer.summary.attempt, 0 if checkpoint.attempt is None else identity(checkpoint, summary)[0])
    packer.append("branch", step=step, attempt=attempt)
    packer.append("checkpoint", step=step, consumed_samples=spec.phase_schedule.after(step).samples)
    for _, val_loss, val_set in (row for row in summary.val_losses if row[0] == step):
        packer.append("assessed", step=step, val_loss=val_loss, val_set=val_set)
    data = data or _inherited_data(manifest, spec)
    rollbacks = tuple(skip for skip in manifest.rollbacks if skip in spec.data.skip_samples)
    own = manifest._replace(spec=spec, data=data, rollbacks=rollbacks, origin=Origin(str(parent), step))
    tasks = {task for phase in data_by_phase(manifest.spec) for task in phase.tasks}  # a plug-in may have changed
    own = own._replace(fingerprints={key: each for key, each in (own.fingerprints or {}).items() if key in tasks})
    child.write_manifest(own, packer, attempt)
    packer.write()
    child.mark()
    return attempt
