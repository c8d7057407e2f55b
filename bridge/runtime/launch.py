"""Starting ranks on this machine, and reporting one error when they fail."""

import contextlib
import multiprocessing
import os
import pickle
import signal
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait
from typing import Any

import torch
import torch.distributed as dist
from tqdm import tqdm

from bridge.errors import BridgeError, Preempted
from bridge.runtime import fork_server, world


class RankFailure(BridgeError):
    """A rank crashed or was killed. The message holds its traceback."""


@contextlib.contextmanager
def on_sigterm(handle: Callable[[], None]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, lambda *_: handle())
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def preempt() -> None:
    """The answer to SIGTERM while there is nothing to save."""
    raise Preempted


def world_size(nproc: int | None) -> int:
    """The number of ranks that `launch` would run on."""
    existing = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))
    if nproc is not None and nproc < 1:
        raise BridgeError(f"--nproc must be at least 1, not {nproc}.")
    if nproc is not None and existing > 1:
        raise BridgeError(f"This process is already one of {existing} ranks. Leave out --nproc under torchrun.")
    return nproc or existing


def launch[T](
    job: Callable[[], T], nproc: int | None = None, timeout_minutes: float = world.DEFAULT_TIMEOUT_MINUTES
) -> T:
    """Run `job` on `nproc` new ranks and return rank 0's result; by default, run it in this process's world."""
    size = world_size(nproc)
    if nproc is None or size == 1:
        world.join(timeout_minutes)
        return job()
    # CUDA does not survive a fork.
    context: Any = multiprocessing.get_context("spawn") if torch.cuda.is_available() else fork_server.context()
    ranks: dict[Any, Any] = {}
    with tempfile.TemporaryDirectory() as meeting_place:
        try:
            for rank in range(size):
                receiver, sender = context.Pipe(duplex=False)
                environment = {**os.environ, "RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(size)}
                arguments = (job, environment, meeting_place, timeout_minutes, sender)
                process = context.Process(target=_run_rank, args=arguments, name=f"Rank {rank}")
                try:
                    process.start()
                except (pickle.PicklingError, AttributeError) as error:
                    raise BridgeError(
                        f"This job cannot be sent to new ranks ({error}). Define a task, and each function of a "
                        "family, at the top level of a module, and not as a lambda."
                    ) from None
                sender.close()
                ranks[receiver] = process
            with on_sigterm(next(iter(ranks.values())).terminate):
                return _supervise(ranks)
        finally:
            for process in ranks.values():
                process.kill()
            for process in ranks.values():
                process.join()


def _supervise(ranks: dict[Any, Any]) -> Any:
    results: dict[Any, Any] = {}
    while running := [pipe for pipe in ranks if pipe not in results]:
        failures: list[tuple[float, BaseException]] = []
        for pipe in [running[running.index(ready)] for ready in wait(running)]:
            try:
                when, results[pipe] = pipe.recv()
            except EOFError:
                # The others' errors are then only echoes of this death.
                raise _cause_of_death(ranks[pipe]) from None
            if isinstance(results[pipe], BaseException):
                failures.append((when, results[pipe]))
        if failures:
            raise min(failures, key=lambda failure: failure[0])[1]
    return results[next(iter(ranks))]


def _cause_of_death(process: Any) -> BaseException:
    process.join()
    if process.exitcode >= 0:
        return RankFailure(f"{process.name} exited with code {process.exitcode}.")
    if (name := signal.Signals(-process.exitcode).name) == "SIGTERM":
        return Preempted()
    return RankFailure(f"{process.name} was killed by {name}." + " Memory may have run out." * (name == "SIGKILL"))


def _run_rank(
    job: Callable[[], Any], environment: dict[str, str], meeting_place: str, timeout_minutes: float, pipe: Connection
) -> None:
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the launcher hears Ctrl-C and ends its ranks
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # until the job listens, and once it has reported
    watchdog = threading.Thread(target=_die_with_launcher, daemon=True)
    watchdog.start()
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which would outlive this rank
    size = int(environment["WORLD_SIZE"])
    torch.set_num_threads(max(1, torch.get_num_threads() // size))
    try:
        with on_sigterm(preempt):
            world.join(timeout_minutes, dist.FileStore(f"{meeting_place}/store", size))
            outcome = job()
    except (BridgeError, Preempted) as error:
        outcome = error
    except Exception:
        outcome = RankFailure(f"Rank {environment['RANK']} failed:\n{traceback.format_exc()}")
    pipe.send((time.monotonic(), outcome))
    watchdog.join()  # leaving now would break the others' connections and bury the first error


def _die_with_launcher() -> None:
    launcher = multiprocessing.parent_process()
    assert launcher is not None
    launcher.join()
    os._exit(1)
