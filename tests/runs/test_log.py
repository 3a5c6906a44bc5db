"""The event log, against a plain list of the same events."""

import json
import random
import subprocess
import threading

import pytest

from tests.runs.histories import FACTORS, SPEC, begin, save, take_step
from tests.support import column, record
from tiercel.errors import InputError
from tiercel.runs import packing, writer
from tiercel.runs.branches import create_branch
from tiercel.runs.capacity import advise
from tiercel.runs.folder import RunFolder
from tiercel.runs.log import Piece


@pytest.fixture(autouse=True)
def _small_packs(monkeypatch):
    monkeypatch.setattr(packing, "SEALED_FROM", 4000)
    monkeypatch.setattr(writer, "_SEGMENTS_PER_PACK", 3)


def live(folder, seed, drivers=6):
    """Attempts that each go back to some checkpoint. Gives all that they recorded."""
    chance, heard, saved, reached = random.Random(seed), [], [0], 0
    for attempt in range(1, drivers + 1):
        with folder.writing() as events:
            events.listeners.append(lambda *event: heard.append(event))
            if attempt == 1:
                begin(folder, events)
            saved = saved[: max(1, len(saved) - chance.choice([0, 0, 1, 3]))]
            events.append("start", step=saved[-1], attempt=attempt)
            if reached > saved[-1]:
                events.append("rewind", step=saved[-1])
            for reached in range(saved[-1] + 1, saved[-1] + chance.randrange(9, 50)):
                take_step(events, reached, chance)
                if reached % 7 == 0:
                    save(folder, events, reached)
                    saved.append(reached)
    return heard, saved[1:]


def plainly_standing(heard, wanted):
    records = []
    for kind, data in heard:
        records = [each for each in records if kind != "rewind" or each["step"] <= data["step"]]
        records += [data] * (kind == wanted)
    return records


def dropped(advice):
    assignments = 2 * (advice.to_step - advice.from_step + 1) * 64 * SPEC.moe.router_topk
    return [[round(cost.drop_rate * assignments) for cost in factor.by_layer] for factor in advice.factors]


def plainly_dropped(records):
    return [list(map(sum, zip(*(each["overflow"][at] for each in records), strict=True))) for at in range(len(FACTORS))]


@pytest.mark.parametrize(
    ("store", "seed"),
    [*(("folder", seed) for seed in range(4)), pytest.param("s3", 0, marks=pytest.mark.slow)],
    indirect=["store"],
)
def test_curves_checkpoints_advice_and_branches_of_any_history(store, seed):
    heard, saved = live(RunFolder(store / "run"), seed)
    folder, chance = RunFolder(store / "run"), random.Random(seed)
    metrics, routing = (plainly_standing(heard, kind) for kind in ("metrics", "routing"))
    assert len(folder.events.sealed()) > 3
    assert (folder.events.true_curve(), folder.checkpoint_steps()) == (metrics, saved)
    everything = list(folder.events.read())
    for at in chance.sample(range(len(everything)), 5):
        assert list(folder.events.read(everything[at].cursor)) == everything[at + 1 :]
    for first, last in [(1, len(routing)), *(sorted(chance.sample(range(1, len(routing)), 2)) for _ in range(4))]:
        assert dropped(advise(folder, first, last)) == plainly_dropped(routing[first - 1 : last])

    children = {step: RunFolder(store / f"from-{step}") for step in (saved[0], chance.choice(saved), saved[-1])}
    for step, child in children.items():
        create_branch(folder, step, child, SPEC)
    folder.place.delete_all()
    for step, child in children.items():
        assert (child.events.true_curve(), child.checkpoint_steps()) == (metrics[:step], [step])
        assert dropped(advise(child)) == plainly_dropped(routing[:step])


def test_a_resume_advice_and_a_branch_open_few_packs(tmp_path, monkeypatch):
    with (folder := RunFolder(tmp_path / "run")).writing() as events:
        begin(folder, events)
        events.append("start", step=0, attempt=1)
        for step in range(1, 601):
            take_step(events, step, random)
            if step % 20 == 0:
                save(folder, events, step)
    opened, read = set(), Piece.read
    monkeypatch.setattr(Piece, "read", lambda piece: opened.add(piece) or read(piece))
    advise(RunFolder(folder.place))
    create_branch(RunFolder(folder.place), 580, RunFolder(tmp_path / "child"), SPEC)
    record(folder.place)
    assert len([piece for piece in opened if piece.is_sealed]) <= 2 < 25 < len(folder.events.sealed())


def test_ordinary_tools_read_the_events_and_few_files_hold_them(tmp_path):
    heard, _ = live(RunFolder(tmp_path), 0)
    printed = subprocess.check_output("zcat -f events/*", shell=True, cwd=tmp_path)
    records = [each for each in map(json.loads, printed.splitlines()) if each.pop("event") == "metrics"]
    assert records == [data for kind, data in heard if kind == "metrics"]
    assert len(list((tmp_path / "events").iterdir())) <= len(RunFolder(tmp_path).events.sealed()) + 6 + 1


def test_a_reader_misses_nothing_while_the_writer_packs(store):
    def write():
        with RunFolder(store).writing() as events:
            for step in range(150):
                events.append("metrics", step=step, filler="x" * 99)
                events.flush()

    (writing := threading.Thread(target=write)).start()
    log, steps, cursor = RunFolder(store).events, [], 0
    while len(steps) < 150:
        for kind, data, cursor in log.read(cursor):  # noqa: B007, B020
            steps += [data["step"]] if kind == "metrics" else []
    writing.join()
    assert steps == list(range(150))


@pytest.mark.parametrize("harm", [lambda file: file.delete(), lambda file: file.write(file.read_bytes()[:-9])])
def test_a_lost_or_cut_pack_is_named(tmp_path, harm):
    live(folder := RunFolder(tmp_path), 0)
    harm(folder.events.sealed()[1].place)
    with pytest.raises(InputError, match=r"events.*restore (it|them) from a backup"):
        column(RunFolder(tmp_path).events.true_curve(), "step")
