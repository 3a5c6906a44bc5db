"""`python -m benchmarks [PART...]`: the figures of docs/performance.md, on a GPU if there is one."""

import sys
from importlib.util import find_spec

import torch

from benchmarks import kernels, launch, paths, training_step
from benchmarks.machine import copy_rate, hardware, product_rate

PARTS = {
    "peer": training_step.beside_transformers,
    "hybrid": training_step.hybrid,
    "variants": training_step.variants,
    "scaling": training_step.scaling,
    "exact": training_step.exact,
    **({"presets": training_step.presets, "paths": paths.main} if torch.cuda.is_available() else {}),
    "kernels": kernels.main,
    **({"launch": launch.main} if find_spec("ray") else {}),
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(PARTS):
        raise SystemExit(f"there is no part {min(unknown)}; choose among {', '.join(PARTS)}")
    rates = f"products {product_rate() / 1e9:,.0f} GFLOP/s in fp32; copies {copy_rate() / 1e9:,.0f} GB/s"
    print(f"{hardware()}; torch {torch.__version__}; {rates}")
    for name in sys.argv[1:] or PARTS:
        PARTS[name]()
