"""Everything between Tiercel and megatron-core: configs, process groups, the CPU adapter and repairs."""
