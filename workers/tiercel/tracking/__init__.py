"""MLflow and W&B. Each is fed from a run's events by a process of its own, the follower, so training never waits."""
