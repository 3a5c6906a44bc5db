"""Plans a job before it runs: its steps, data, memory, time and cost. Nothing here imports torch."""
