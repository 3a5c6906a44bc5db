"""The job spec, its presets and its schedules. Nothing here imports torch."""
