"""A CUDA driver that answers as an H100 and computes nothing, so that the real CUDA stack runs with no GPU.

Run a command over it with `python -m null_driver COMMAND...`. docs/null-driver.md says what it can and cannot show.

- `src/` replaces the CUDA driver and runtime (graphs too), cuBLAS, cuDNN, NCCL and NVML. `build` compiles it.
- `values` invents what the host reads back. It is the only change to a worker, and `site/` applies it to each.
- `calls` reads the driver's log, and checks that ranks agree on their collectives.
- `lone_rank` runs one rank of a job whose other ranks are absent, which is how a full-size job fits a small machine.
"""
