"""Python imports this at its start. It applies `null_driver.values` in each process that goes on to train."""

import sys
from importlib.abc import MetaPathFinder


class _BeforeTraining(MetaPathFinder):
    def find_spec(self, fullname: str, *_: object) -> None:
        if fullname == "tiercel.training":
            from null_driver import values

            values.install()


sys.meta_path.insert(0, _BeforeTraining())
