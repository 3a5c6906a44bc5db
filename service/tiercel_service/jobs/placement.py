"""Which queued jobs start. Ray would accept them all, and let the ones that do not fit wait unseen."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from tiercel.spec.job import JobSpec
from tiercel_service.jobs.lifecycle import State, Status

_UNITS = 10_000  # Ray counts resources in whole ten-thousandths


def _needs(spec: JobSpec, count: int, cluster: Mapping[str, float]) -> Counter[str]:
    workers, on_gpus = spec.workers, spec.uses_gpus(available=cluster.get("GPU", 0) > 0)
    return Counter(CPU=count * int(workers.cpus * _UNITS), GPU=count * on_gpus * _UNITS)


def _describe(amounts: Counter[str]) -> str:
    return " and ".join(f"{amount / _UNITS:g} {name}s" for name, amount in amounts.items() if amount > 0)


def place(queue: Iterable[JobSpec], running: Iterable[JobSpec], cluster: Mapping[str, float]) -> Iterator[Status]:
    """The next status of each queued job, in turn. None overtakes a job that is waiting for room."""
    total = Counter({name: int(cluster.get(name, 0) * _UNITS) for name in ("CPU", "GPU")})
    free = total - sum((_needs(spec, spec.workers.most, cluster) for spec in running), Counter())
    someone_waits = False
    for spec in queue:
        needs = _needs(spec, spec.workers.fewest, cluster)
        if not needs <= total:
            yield Status(
                State.QUEUED,
                f"it needs {_describe(needs)}, and the cluster has only {_describe(total)}; "
                "cancel it, and submit it with other `workers`",
            )
        elif someone_waits:
            yield Status(State.QUEUED, "waiting behind a job with a higher priority or an earlier submission")
        elif needs <= free:
            free -= _needs(spec, spec.workers.most, cluster)
            yield Status(State.STARTING)
        else:
            someone_waits = True
            yield Status(State.QUEUED, f"waiting for {_describe(needs)}")
