"""The life of one `tiercel train`: check the inputs, take the run's lease, and hand over to its attempts."""

import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import cache, partial

from tiercel.data.cache import Entry, Progress, Task, no_progress, on_this_machine
from tiercel.data.cache_cleaning import register_run, starting
from tiercel.driver.attempts import Attempts, Result, Resumption
from tiercel.driver.engine_probe import engine_is_usable
from tiercel.driver.inputs import Inputs, gather_inputs
from tiercel.driver.launchers.base import Launcher
from tiercel.driver.signals import handling_stop_signals, set_on_signal
from tiercel.driver.watchdog import DriverContext
from tiercel.errors import InputError, as_failure
from tiercel.runs.drivers import ResumeState
from tiercel.runs.folder import RunFolder
from tiercel.runs.manifest import Origin
from tiercel.runs.retention import assess_earlier_checkpoints, keep_through_change
from tiercel.runs.tensorboard import TensorBoard
from tiercel.runs.writer import Listener
from tiercel.spec.history import differences
from tiercel.spec.job import JobSpec
from tiercel.storage import Located
from tiercel.storage.retry import use_long_retries
from tiercel.tracking.followers import catch_up, following, require_usable

Watch = Callable[[JobSpec], AbstractContextManager[Listener]]

_WORTH_A_CLUSTER = 2**22  # bytes of text; less is done before a task has started


def train(
    spec: JobSpec,
    run_dir: Located,
    launcher: AbstractContextManager[Launcher],
    *,
    stop_at: int | None = None,
    origin: Origin | None = None,
    amend: bool = False,
    may_keep_fewer: bool = False,
    resume_state: ResumeState = ResumeState(),  # noqa: B008 - immutable
    worker_limit: Callable[[], int | None] = lambda: None,
    progress: Progress = no_progress,
    warn: Callable[[str], None] = lambda _: None,
    advise: Callable[[JobSpec, Inputs], Iterable[str]] = lambda *_: (),
    announce: Callable[[Inputs], None] = lambda _: None,
    watch: Watch = lambda _: nullcontext(lambda *_: None),
) -> Result:
    """Run a job, or resume it from the folder's newest whole checkpoint.

    With `may_keep_fewer`, a lower `train.keep_checkpoints` also applies to the checkpoints that exist. `advise` gives
    the plan's warnings for the resolved spec. `announce` hears of a change before it takes effect, and `watch`
    surrounds all attempts.
    """
    folder, warnings = RunFolder(run_dir), list[str]()

    def note(warning: str) -> None:
        """Show a warning now, and have it recorded once the log is open."""
        if warning not in warnings:
            warnings.append(warning)
            warn(warning)

    require_usable(spec.trackers)
    if reason := folder.place.why_access_will_end():
        raise InputError(reason)
    try:
        with ExitStack() as stack:
            # Each is started when it is first needed, so that bad input is refused quickly and leaves nothing.
            workers = cache(lambda: stack.enter_context(launcher))
            events = cache(lambda: stack.enter_context(folder.writing(resume_state.wait_for_lease_s)))

            def tokenize(tasks: Sequence[Task], advance: Callable[[int], None]) -> list[Entry]:
                is_little = sum(task.size for task in tasks) < _WORTH_A_CLUSTER
                return on_this_machine(tasks, advance) if is_little else workers().tokenize(spec, tasks, advance)

            if not folder.exists() and resume_state.has_begun:
                raise InputError(f"the run folder {folder} has been deleted; restore it, or submit a new job")
            use_long_retries()  # only now, as a store that has never answered is more likely misconfigured
            (cache_use := stack.enter_context(ExitStack())).enter_context(starting(folder))
            inputs = gather_inputs(spec, folder, origin, progress, tokenize, amend=amend)
            for warning in inputs.warnings:
                note(warning)
            if inputs.earlier and differences(inputs.earlier, inputs.spec, inputs.step):
                announce(inputs)
            if origin and not folder.exists():
                inputs.branch_from(origin, folder)
            resumption = Resumption(folder, inputs.spec.total_steps, stop_at)
            if folder.exists():
                if done := resumption.is_over_already():
                    for fault in catch_up(folder):
                        warn(fault)
                    return done
                events()
            previous = folder.read_manifest().spec if folder.exists() else None
            is_open = spec.workers.accelerator == "auto" and not previous
            has_gpus = (
                workers().has_gpus() if is_open and resume_state.has_gpus is None else bool(resume_state.has_gpus)
            )
            has_engine = cache(partial(engine_is_usable, inputs.spec, note))
            resolved = inputs.spec.resolve(gpus_available=has_gpus, previous=previous, has_engine=has_engine)
            for warning in advise(resolved, inputs):
                note(warning)
            workers().check(resolved)
            if events() and folder.exists():
                inputs.check_against(folder)

            driver_context = DriverContext(workers(), threading.Event(), worker_limit, resume_state.patience_s)
            with handling_stop_signals(set_on_signal(driver_context.stopping)):
                if previous:
                    keep_through_change(folder, previous, resolved, may_keep_fewer=may_keep_fewer)
                if previous and folder.read_manifest().fingerprints is None:  # an earlier release has stored it
                    assess_earlier_checkpoints(folder, events())
                manifest = inputs.store(resolved, folder, events())
                register_run(folder)
                cache_use.close()

                def record(warning: str) -> None:
                    events().append("warning", step=inputs.step, message=warning)

                def warn_and_record(warning: str) -> None:
                    warn(warning)
                    record(warning)

                for warning in warnings:
                    record(warning)
                with (
                    TensorBoard(folder),
                    following(folder, resolved.trackers, warn_and_record),
                    watch(resolved) as show,
                ):
                    events().listeners.append(show)
                    try:
                        return Attempts(manifest, resumption, events(), driver_context, resume_state).until_the_end()
                    finally:
                        events().listeners.remove(show)
    except OSError as error:
        raise as_failure(error) from error
