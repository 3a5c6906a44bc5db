"""The event log, against a plain list of the same events."""

import json
import random
import subprocess
import threading

import pytest

from tests.runs.histories import FACTORS, SPEC, begin, save, take_step
from tests.support import column, record
from tiercel.errors import InputError
from tiercel.runs import compaction as packing
from tiercel.runs import writer
from tiercel.runs.branches import create_branch
from tiercel.runs.capacity import advise
from tiercel.runs.folder import RunFolder
from tiercel.runs.log import EventFile


@pytest.fixture(autouse=True)
def _small_files(monkeypatch):
    monkeypatch.setattr(packing, "SEALED_FROM", 4000)
    monkeypatch.setattr(writer, "_SEGMENTS_PER_COMPACTION", 3)


def simulate_run(folder, seed, drivers=6):
    """Write attempts that each go back to some checkpoint. Give all their events, and the live checkpoints' steps."""
    rng = random.Random(seed)
    recorded = []
    saved = [0]
    reached = 0
    for attempt in range(1, drivers + 1):
        with folder.writing() as events:
            events.listeners.append(lambda *event: recorded.append(event))
            if attempt == 1:
                begin(folder, events)
            saved = saved[: max(1, len(saved) - rng.choice([0, 0, 1, 3]))]
            events.append("start", step=saved[-1], attempt=attempt)
            if reached > saved[-1]:
                events.append("rewind", step=saved[-1])
            for reached in range(saved[-1] + 1, saved[-1] + rng.randrange(9, 50)):
                take_step(events, reached, rng)
                if reached % 7 == 0:
                    save(folder, events, reached)
                    saved.append(reached)
    return recorded, saved[1:]


def reference_curve(recorded, wanted):
    records = []
    for kind, data in recorded:
        records = [each for each in records if kind != "rewind" or each["step"] <= data["step"]]
        if kind == wanted:
            records.append(data)
    return records


def dropped(advice):
    assignments = 2 * (advice.to_step - advice.from_step + 1) * 64 * SPEC.moe.router_topk
    return [[round(cost.drop_rate * assignments) for cost in factor.by_layer] for factor in advice.factors]


def reference_dropped(records):
    return [list(map(sum, zip(*(each["overflow"][at] for each in records), strict=True))) for at in range(len(FACTORS))]


@pytest.mark.parametrize(
    ("store", "seed"),
    [*(("folder", seed) for seed in range(4)), pytest.param("s3", 0, marks=pytest.mark.slow)],
    indirect=["store"],
)
def test_curves_checkpoints_advice_and_branches_of_any_history(store, seed):
    recorded, saved = simulate_run(RunFolder(store / "run"), seed)
    folder, rng = RunFolder(store / "run"), random.Random(seed)
    metrics, routing = (reference_curve(recorded, kind) for kind in ("metrics", "routing"))
    assert len(folder.events.sealed()) > 3
    assert (folder.events.true_curve(), folder.checkpoint_steps()) == (metrics, saved)
    everything = list(folder.events.read())
    for at in rng.sample(range(len(everything)), 5):
        assert list(folder.events.read(everything[at].cursor)) == everything[at + 1 :]
    for first, last in [(1, len(routing)), *(sorted(rng.sample(range(1, len(routing)), 2)) for _ in range(4))]:
        assert dropped(advise(folder, first, last)) == reference_dropped(routing[first - 1 : last])

    children = {step: RunFolder(store / f"from-{step}") for step in (saved[0], rng.choice(saved), saved[-1])}
    for step, child in children.items():
        create_branch(folder, step, child, SPEC)
    folder.place.delete_all()
    for step, child in children.items():
        assert (child.events.true_curve(), child.checkpoint_steps()) == (metrics[:step], [step])
        assert dropped(advise(child)) == reference_dropped(routing[:step])


def test_a_resume_advice_and_a_branch_open_few_sealed_files(tmp_path, monkeypatch):
    folder = RunFolder(tmp_path / "run")
    with folder.writing() as events:
        begin(folder, events)
        events.append("start", step=0, attempt=1)
        for step in range(1, 601):
            take_step(events, step, random)
            if step % 20 == 0:
                save(folder, events, step)
    opened, read = set(), EventFile.read
    monkeypatch.setattr(EventFile, "read", lambda file: opened.add(file) or read(file))
    advise(RunFolder(folder.place))
    create_branch(RunFolder(folder.place), 580, RunFolder(tmp_path / "child"), SPEC)
    record(folder.place)
    assert len([file for file in opened if file.is_sealed]) <= 2 < 25 < len(folder.events.sealed())


def test_ordinary_tools_read_the_events_and_few_files_hold_them(tmp_path):
    recorded, _ = simulate_run(RunFolder(tmp_path), 0)
    printed = subprocess.check_output("zcat -f events/*", shell=True, cwd=tmp_path)
    records = [each for each in map(json.loads, printed.splitlines()) if each.pop("event") == "metrics"]
    assert records == [data for kind, data in recorded if kind == "metrics"]
    assert len(list((tmp_path / "events").iterdir())) <= len(RunFolder(tmp_path).events.sealed()) + 6 + 1


def test_a_reader_misses_nothing_while_the_writer_compacts(store):
    def write():
        with RunFolder(store).writing() as events:
            for step in range(150):
                events.append("metrics", step=step, filler="x" * 99)
                events.flush()

    writing = threading.Thread(target=write)
    writing.start()
    log, steps, cursor = RunFolder(store).events, [], 0
    while len(steps) < 150:
        for kind, data, cursor in log.read(cursor):  # noqa: B007, B020
            if kind == "metrics":
                steps.append(data["step"])
    writing.join()
    assert steps == list(range(150))


@pytest.mark.parametrize("damage", [lambda file: file.delete(), lambda file: file.write(file.read_bytes()[:-9])])
def test_a_lost_or_cut_sealed_file_is_named(tmp_path, damage):
    folder = RunFolder(tmp_path)
    simulate_run(folder, 0)
    damage(folder.events.sealed()[1].place)
    with pytest.raises(InputError, match=r"events.*restore (it|them) from a backup"):
        column(RunFolder(tmp_path).events.true_curve(), "step")
