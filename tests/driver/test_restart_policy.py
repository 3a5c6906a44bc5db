"""The restart policy, case by case."""

import pytest

from tiercel.driver.restart_policy import Budget, Ending, decide, failures_after
from tiercel.errors import Damaged, Diverged, RunFailed, WorkersEvicted, WorkersLost

BUDGET = Budget(total_steps=100, max_restarts=2)
LOST, EVICTED, DRAIN = WorkersLost("worker 1 died"), WorkersEvicted("Ray killed it"), "a node is being drained"


@pytest.mark.parametrize(
    ("ending", "budget", "outcome", "reason"),
    [
        (Ending(saved_step=100), BUDGET, "succeeded", None),
        (Ending(LOST, saved_step=100), BUDGET, "succeeded", None),
        (Ending(RunFailed("a bug"), saved_step=100), BUDGET, "failed", "a bug"),
        (Ending(Diverged("it diverged"), rollback_from=7), BUDGET, "failed", "it diverged"),
        (Ending(LOST), BUDGET._replace(failures=1), "lost", "worker 1 died"),
        (Ending(LOST), BUDGET._replace(failures=2), "failed", "that is failure 3 with no new checkpoint"),
        (Ending(LOST), BUDGET._replace(can_restart=False), "failed", "worker 1 died"),
        (Ending(EVICTED), BUDGET._replace(failures=2), "evicted", "Ray killed it"),
        (Ending(LOST, drain=DRAIN), BUDGET._replace(failures=2), "resized", "went before the job had saved"),
        (Ending(Damaged("folder", "a bit"), resumed_step=40), BUDGET, "damaged", "step 40"),
        (Ending(LOST, rollback_from=7), BUDGET._replace(failures=2), "rolled_back", "spiked at step 7"),
        (Ending(resize="there is room", next_phase=1), BUDGET, "resized", "there is room"),
        (Ending(drain=DRAIN, is_stop_requested=True), BUDGET, "stopped", None),
        (Ending(next_phase="anneal"), BUDGET, "next_phase", "phase anneal begins"),
        (Ending(next_phase=1, is_stop_requested=True, stop="it gave up"), BUDGET, "stopped", "it gave up"),
    ],
)
def test_what_follows_an_attempt(ending, budget, outcome, reason):
    decision = decide(ending, budget)
    assert decision.outcome == outcome
    assert reason in decision.reason if reason else decision.reason is None


def test_only_lost_workers_count_and_a_checkpoint_resets_the_count():
    ends = [failures_after(1, "end", {"outcome": outcome}) for outcome in ("lost", "evicted", "resized", "stopped")]
    assert (ends, failures_after(2, "checkpoint", {})) == ([2, 1, 1, 1], 0)
