"""What computes a model's tasks and keeps its shards: a cluster, or this process's threads.

Neither changes Dask's settings, or which client is the default.
"""

import contextlib
from typing import Any

import dask
from dask.base import get_scheduler
from dask.system import CPU_COUNT
from distributed import Client, get_worker, secede


class Threads:
    """Dask's threaded scheduler. Kernels release the GIL, so threads serve as well as processes."""

    client = None

    def compute(self, tasks: list[Any]) -> list[Any]:
        """Give the results of tasks."""
        return list(dask.compute(*tasks, scheduler="threads"))

    def persist(self, tasks: list[Any]) -> list[Any]:
        """Compute tasks, and give references to their results for use in later tasks."""
        return [dask.delayed(result, traverse=False) for result in self.compute(tasks)]

    def n_threads(self) -> int:
        """Count the tasks that can run at once."""
        return int(CPU_COUNT)

    def for_any_scheduler(self, tasks: list[Any]) -> list[Any]:
        """Give equivalent tasks that the caller may compute on any scheduler."""
        return tasks


class Cluster:
    """The workers of a client. It has the methods of `Threads`."""

    def __init__(self, client: Any) -> None:
        self.client = client

    def compute(self, tasks: list[Any]) -> list[Any]:
        if self.client.status in ("closing", "closed"):
            raise ValueError(
                "The Dask client is closed, and its workers no longer hold any shards."
            )
        return list(self.client.compute(tasks, sync=True))

    def persist(self, tasks: list[Any]) -> list[Any]:
        return list(self.client.compute(tasks))

    def n_threads(self) -> int:
        return max(1, sum(self.client.nthreads().values()))

    def for_any_scheduler(self, tasks: list[Any]) -> list[Any]:
        if get_scheduler() == self.client.get:
            return tasks
        # No other scheduler knows this cluster's futures.
        return [dask.delayed(_Request(self.client, task))() for task in tasks]


Runner = Threads | Cluster


class _Request:
    """A call that has a cluster compute a task. In another process, it connects by address."""

    def __init__(self, client: Any, task: Any) -> None:
        self._client = client
        self._task = task

    def __call__(self) -> Any:
        if not isinstance(self._client, str):
            return self._client.compute(self._task, sync=True)
        with contextlib.suppress(ValueError):  # A worker that waits must leave its thread free.
            get_worker()
            secede()
        with Client(self._client, set_as_default=False) as client:
            return client.compute(self._task, sync=True)

    def __reduce__(self) -> tuple[Any, ...]:
        client = self._client
        return _Request, (
            client if isinstance(client, str) else client.scheduler.address,
            self._task,
        )


def runner_for(client: Any) -> Runner:
    """Use the client passed, or the current one, or else threads."""
    try:
        return Cluster(client or Client.current())
    except ValueError:
        return Threads()
