"""Counts what one rank of a GPU job asks of its device in a step, over the null driver.

`job.count_steps` trains, `watch` sees each operator, and `ledger` says which part of the model called it.
"""

import tiercel  # noqa: F401  # it must be imported before megatron-core
