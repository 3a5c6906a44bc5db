"""The ways to start a job's workers: as local processes, under torchrun, or through Ray Train."""
