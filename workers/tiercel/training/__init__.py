"""The worker: Lightning on megatron-core."""
