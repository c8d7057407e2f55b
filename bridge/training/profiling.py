"""Tracing the steps that `profiling.*` names."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist

from bridge.training.config import ProfilingConfig


@contextlib.contextmanager
def tracing(config: ProfilingConfig, iteration: int, folder: Path) -> Iterator[None]:
    first, rank = config.profile_step_start, dist.get_rank()
    if not (first and first <= iteration <= (config.profile_step_end or first) and rank in config.profile_ranks):
        yield
        return
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # its notes on starting and stopping rank above its errors
    with torch.profiler.profile(record_shapes=True) as profiler:
        yield
    (traces := folder / "traces").mkdir(exist_ok=True)
    profiler.export_chrome_trace(str(traces / f"step_{iteration}_rank_{rank}.json.gz"))
