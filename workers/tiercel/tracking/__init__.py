"""MLflow and W&B. Each follows a run's events by cursor, in a process of its own, and so holds nothing up."""
