"""Ray's workers: the nodes that they get, and what Ray's memory monitor does to them."""

import psutil
import pytest

from tests.service.running import RunningService
from tests.support import assert_undisturbed, column, document, events, reached, run_job, wait_for, worker
from tiercel.ray_cluster.capacity import nodes_for

GIB = 2**30


@pytest.mark.ray
@pytest.mark.thorough
@pytest.mark.timeout(1200)
def test_a_job_that_takes_too_much_memory_fails_and_its_neighbours_end_as_they_would_have(tmp_path, text):
    """The large job is the oldest, so Ray kills its neighbours first. It grows once they are under way."""
    share = ("workers.cpus=0.5", "batch.rampup_batch_size=null", "train.val_every=0")
    neighbour = (*share, "batch.global_batch_size=32", "train.max_steps=200", "train.checkpoint_every=20")
    large = (
        *share,
        "model={num_layers: 3, hidden_size: 256, num_attention_heads: 4, window_size: 8}",
        "batch={seq_length: 32, micro_batch_size: 1, global_batch_size: 1}",
        "train.max_steps=101",
        "phases=[{until_step: 100}, {batch: {micro_batch_size: 4096, global_batch_size: 4096}}]",  # 15 GiB
    )
    memory = psutil.virtual_memory()
    threshold = (memory.total - memory.available + 6 * GIB) / memory.total
    with RunningService(tmp_path / "home", text, env={"RAY_memory_usage_threshold": f"{threshold:.3f}"}) as service:
        runs, greedy = service.home / "runs", service.client.submit(document(text, *large))
        reached(runs / greedy["id"], 1)
        (held := worker(runs / greedy["id"], 0)).suspend()
        others = [service.client.submit(document(text, *neighbour)) for _ in range(2)]
        for job in others:
            reached(runs / job["id"], 1)
        held.resume()
        wait_for(lambda: service.client.job(greedy["id"])["finished_at"], "the large job's end", 600)
        for job in others:
            wait_for(lambda job=job: service.client.job(job["id"])["finished_at"], "a neighbour's end", 600)
        greedy, *others = (service.client.job(job["id"]) for job in (greedy, *others))

    assert (greedy["state"], greedy["reason"].startswith("out of memory")) == ("failed", True), greedy["reason"]
    assert [job["state"] for job in others] == ["succeeded"] * 2, column(others, "reason")
    assert "evicted" in column(events(runs / others[-1]["id"], "end"), "outcome")
    run_job(tmp_path / "undisturbed", text, *neighbour)
    for job in others:
        assert_undisturbed(runs / job["id"], tmp_path / "undisturbed")


@pytest.mark.parametrize(
    ("workers", "group", "room", "nodes"),
    [
        (4, 2, {"a": 8, "b": 4, "c": 3}, "bbbb"),
        (8, 4, {"a": 6, "b": 3, "c": 5}, "aaaacccc"),
        (8, 4, {"a": 6, "b": 3, "c": 3}, ""),
    ],
)
def test_no_group_is_divided_between_nodes(workers, group, room, nodes):
    assert nodes_for(workers, group, room) == list(nodes)
