"""How many cores a run may use. OMP_NUM_THREADS limits them, as it does for NumPy, and as Dask's workers set it."""

import contextlib
import os
from collections.abc import Iterator

LIMIT = "OMP_NUM_THREADS"


def available() -> int:
    """Those that this process may run on, up to any limit."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limit = os.environ.get(LIMIT, "")
    return max(min(count, int(limit)), 1) if limit.isdigit() else count


@contextlib.contextmanager
def shared_among(runs: int) -> Iterator[None]:
    """Each process that is started inside `with` gets one of this many equal parts of the cores."""
    before = os.environ.get(LIMIT)
    os.environ[LIMIT] = str(max(available() // runs, 1))
    try:
        yield
    finally:
        del os.environ[LIMIT]
        if before is not None:
            os.environ[LIMIT] = before
