"""What a job will do and need, worked out before it runs. Nothing here imports torch."""
