"""One rank of a GPU job on the `meta` device, whose tensors have shapes and no memory. docs/performance.md has more.

`job.run_on_meta` trains, `watch` checks and counts each operator, and `stand_ins` lists what differs from a GPU.
"""

import tiercel  # noqa: F401  # it must be imported before megatron-core
