from tiercel.ray_cluster.autoscaler import Reply
from tiercel.ray_cluster.capacity import ANY_GPU, REFUSED, Answer, Capacity, Demand, Gang
from tiercel.ray_cluster.monitor import Report
from tiercel_service.cluster.external import SCALE_UP_TIMEOUT_S, Growth
from tiercel_service.db.limits import Limit, Limits
from tiercel_service.jobs.fairness import Claim
from tiercel_service.jobs.lifecycle import State
from tiercel_service.jobs.placement import place

COMING = Answer("coming", "nodes are on their way")
NODE = {"CPU": 4.0}


def claim(job, count, priority=0, state=State.QUEUED, most=None, held=None, cpus=1.0, accelerator="auto"):
    held = 0 if state is State.QUEUED else held or count
    return Claim(job, priority, Demand(count, most or count, 1, cpus, accelerator), state, held)


def placed(*claims, nodes=(NODE,)):
    return place(sorted(claims, key=lambda c: -c.priority), Capacity(list(nodes), list(nodes)))


def test_no_job_overtakes_one_that_waits_and_one_that_never_fits_blocks_nobody():
    running = claim("old", 1, state=State.RUNNING)
    decided = placed(running, claim("never", 5), claim("fits", 2), claim("waits", 2), claim("small", 1))
    assert (decided.start, decided.preempt) == (["fits"], {})
    assert decided.wait["never"].startswith("it needs 5 workers with 1 CPU each, and the cluster has only room for 4")
    assert decided.wait["waits"] == "waiting for room for 2 workers with 1 CPU each"
    assert decided.wait["small"].startswith("waiting behind")


def test_a_capped_priority_also_decides_who_gets_the_spare_workers():
    capped = claim("capped", 1, priority=100, state=State.RUNNING, most=4)._replace(owner="a", number=2)
    other = claim("other", 1, priority=5, state=State.RUNNING, most=4)._replace(owner="b", number=1)
    decided = place([capped, other], Capacity([NODE], [NODE]), limits=Limits({"a": Limit(None, 0)}))
    assert decided.workers == {"other": 3, "capped": 1}


def test_a_worker_must_fit_one_node_and_cpu_jobs_leave_the_gpu_nodes_alone():
    assert "only room for 0" in placed(claim("wide", 1, cpus=6), nodes=[NODE, NODE]).wait["wide"]
    gpus = [{"CPU": 64.0, "GPU": 8.0}] * 2
    decided = placed(claim("gpu", 16), claim("cpu", 4, accelerator="cpu"), claim("more", 1), nodes=[NODE, *gpus])
    assert (decided.start, list(decided.wait)) == (["gpu", "cpu"], ["more"])


def test_a_higher_priority_preempts_only_what_it_must():
    running = [claim("first", 2, state=State.RUNNING), claim("second", 2, state=State.RUNNING)]
    decided = placed(*running, claim("urgent", 2, priority=1))
    assert (decided.start, decided.preempt) == ([], {"second": "preempted by urgent, which has a higher priority"})
    assert not placed(*running, claim("equal", 2)).preempt
    assert not placed(*running, claim("too big", 5, priority=1)).preempt
    saving = placed(running[0], running[1]._replace(state=State.STOPPING), claim("urgent", 2, priority=1))
    assert (saving.start, saving.preempt) == ([], {})
    assert placed(running[0], claim("second", 2), claim("urgent", 2, priority=1)).start == ["urgent"]


def test_an_elastic_job_takes_what_is_left_and_gives_it_back():
    assert placed(claim("elastic", 1, most=9)).workers == {"elastic": 4}
    decided = placed(claim("elastic", 1, most=9, held=4, state=State.RUNNING), claim("new", 3))
    assert (decided.workers, decided.start, decided.preempt) == ({"elastic": 1, "new": 3}, [], {})


def cpus(workers):
    return Gang(workers, 1.0, "cpu")


def scaled(*claims, nodes=(), answers=(), gpus_may_come=False, taken=()):
    capacity = Capacity(list(nodes), list(nodes), "autoscaler", gpus_may_come, taken)
    return place(sorted(claims, key=lambda c: -c.priority), capacity, dict(answers))


def test_on_an_empty_cluster_each_job_asks_for_its_nodes_and_an_elastic_one_then_for_its_most():
    jobs = (claim("fixed", 3), claim("elastic", 2, most=6))
    assert scaled(*jobs).ask == {cpus(3): 1, cpus(2): 1}
    decided = scaled(*jobs, answers={cpus(3): COMING, cpus(2): COMING})
    assert (decided.ask, decided.start) == ({cpus(3): 1, cpus(2): 1, cpus(1): 4}, [])
    assert decided.wait["fixed"] == "waiting for room for 3 workers with 1 CPU each: nodes are on their way"


def test_auto_waits_to_hear_of_gpus_and_then_asks_for_them():
    assert scaled(claim("auto", 2), gpus_may_come=None).ask == {ANY_GPU: 1}
    assert scaled(claim("auto", 2), gpus_may_come=True).ask == {Gang(2, 1.0, "gpu"): 1}


def test_a_higher_priority_preempts_only_when_no_node_will_come():
    jobs = (claim("old", 4, state=State.RUNNING), claim("urgent", 4, priority=1))
    assert not scaled(*jobs, nodes=[NODE], answers={cpus(4): COMING}).preempt
    assert scaled(*jobs, nodes=[NODE], answers={cpus(4): REFUSED}).preempt.keys() == {"old"}


def test_other_peoples_jobs_take_room_and_a_job_behind_them_holds_up_nobody():
    decided = scaled(claim("big", 3), claim("small", 1), nodes=[NODE], taken=[{"CPU": 2}], answers={cpus(3): REFUSED})
    assert decided.start == ["small"]
    assert "jobs from outside this service hold some" in decided.wait["big"]


def test_a_job_whose_nodes_never_come_keeps_asking_but_gives_up_the_idle_room():
    growth, jobs = Growth(), (claim("big", 6), claim("small", 2))
    report = Report([NODE], [NODE], [], {cpus(6): Reply(COMING, 4)}, True, False, False)

    def at(seconds):
        return scaled(*jobs, nodes=[NODE], answers=growth.cluster_state(report, {cpus(6): 1}, seconds).answers)

    assert at(0).start == at(SCALE_UP_TIMEOUT_S).start == []
    late = at(SCALE_UP_TIMEOUT_S + 1)
    assert (late.start, late.ask) == (["small"], {cpus(6): 1})
    assert "no node has come in 5 minutes" in late.wait["big"]
