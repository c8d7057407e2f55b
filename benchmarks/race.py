"""Running contenders, each in a process of its own, so that one's failure or memory is not another's."""

import contextlib
import itertools
import math
import multiprocessing
import os
import signal
import statistics
import sys
import tempfile
import time
import traceback
import warnings
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from benchmarks.contenders import Contender, Step
from benchmarks.workloads import Workload

_SIDE_BY_SIDE = 2  # peers that share the memory with Bridge


@dataclass
class Result:
    name: str
    warmup: int
    steps: list[Step] = field(default_factory=list)
    failure: str | None = None
    gemm_tflops: list[float] = field(default_factory=list)  # between its steps

    def per_second(self, what: str) -> float:
        """The median leaves out a late recompilation."""
        return statistics.median(getattr(step, what) / step.seconds for step in self.steps[self.warmup :])


def race(work: Workload, names: list[str], seconds: float = math.inf) -> list[list[Result]]:
    """The results of each heat. On CPU, whose speed drifts, Bridge runs in every heat and takes turns with its peers.

    A GPU holds one contender at a time.
    """
    deadline, ours = time.monotonic() + seconds, [name for name in names if name in work.targets]
    if not torch.cuda.is_available() and seconds == math.inf:
        groups = list(itertools.batched(names[len(ours) :], _SIDE_BY_SIDE)) or [()]
        return [_take_turns(work, [*ours, *peers], deadline) for peers in groups]
    results = []
    for place, name in enumerate(names):  # one that hangs leaves time for the rest
        share = (deadline - time.monotonic()) * 2 / (len(names) - place + 1)
        results += _take_turns(work, [name], time.monotonic() + share)
    return [results]


def _take_turns(work: Workload, names: list[str], deadline: float) -> list[Result]:
    # A fork is quick, but would count everyone's imports in each one's memory, and CUDA does not survive it.
    context: Any = multiprocessing.get_context("forkserver" if work.is_tiny else "spawn")
    context.set_forkserver_preload(["benchmarks.preload"])
    with contextlib.ExitStack() as stack:
        entries = []
        for name in names:
            folder, (pipe, theirs) = stack.enter_context(tempfile.TemporaryDirectory()), context.Pipe()
            (process := context.Process(target=_contend, args=(work, name, theirs, Path(folder)))).start()
            theirs.close()
            stack.callback(process.join)
            stack.callback(process.kill)
            entries.append((Result(name, work.warmup), pipe, process))
        for _ in range(work.steps):
            for result, pipe, process in entries:
                if not result.failure:
                    _step(result, pipe, process, deadline)
                if "gemm" in work.targets.get(result.name, {}):
                    result.gemm_tflops.append(_gemm_tflops(128 if work.is_tiny else 2048))
    return [result for result, *_ in entries]


def _step(result: Result, pipe: Connection, process: Any, deadline: float) -> None:
    with contextlib.suppress(ConnectionError):  # what it said before it ended is still in the pipe
        pipe.send(None)
    try:
        answer = pipe.recv() if pipe.poll(None if deadline == math.inf else deadline - time.monotonic()) else "too slow"
    except (EOFError, ConnectionError):
        process.join()
        answer = "killed, as when memory runs out" if process.exitcode == -signal.SIGKILL else "crashed"
    if isinstance(answer, Step):
        result.steps.append(answer)
    else:
        result.failure = answer
        process.kill()


def _contend(work: Workload, name: str, pipe: Connection, folder: Path) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # the Trainer prints each step
    warnings.simplefilter("ignore")
    try:
        Contender(work, name, pipe, folder).run()
    except Exception as error:
        traceback.print_exc()
        pipe.send(f"{type(error).__name__}: {error}".splitlines()[0][:100])
    pipe.recv()  # leaving now would take time from another's step


def _gemm_tflops(size: int) -> float:
    """The best of a few bf16 products, in both layouts of the second matrix."""
    left, right = torch.randn(2, size, size).bfloat16()
    seconds = []
    for other in [right, right.T] * 3:
        start = time.perf_counter()
        left @ other
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds) / 1e12
