"""Two "nodes" on this machine, each started as a cluster starts it, survive a kill and a pre-emption."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from bridge.runtime import world
from tests.functional.test_resume import assert_same_run, checkpoints, logged, wait_until
from tests.support import assert_refused, bridge, succeeds, token_rows, train_words, write_rows

NODE = Path(__file__).parents[2] / "docker/bridge-node"
STEPS = 24
SETTINGS = ["dp=2", f"train.train_iters={STEPS}", "checkpoint.save_interval=4", "dist.distributed_timeout_minutes=1"]


class Node(subprocess.Popen):
    def is_alive(self):
        return self.poll() is None

    def crash(self):
        """The script, torchrun and the rank, with no chance for any to tell the other node."""
        processes = [self.pid] if self.is_alive() else []
        for parent in processes:
            processes += map(int, subprocess.run(["pgrep", "-P", str(parent)], capture_output=True).stdout.split())
        for process in processes:
            with contextlib.suppress(ProcessLookupError):
                os.kill(process, signal.SIGKILL)
        self.wait()
        return len(processes)


@contextlib.contextmanager
def two_nodes(model, data, run):
    words = train_words(model, data, "overruled", *SETTINGS)[1:]
    del words[words.index("--nproc") : words.index("--nproc") + 2]
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        environment = os.environ | {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // 2)),  # as with --nproc 2
            "BRIDGE_LOCAL_DIR": str(run.parent),
            "PET_NNODES": "2",
            "PET_NPROC_PER_NODE": "1",
            "PET_MASTER_ADDR": "127.0.0.1",
            "PET_MASTER_PORT": str(probe.getsockname()[1]),
        }
    nodes = [Node([NODE, run, *words], env=environment | {"PET_NODE_RANK": rank}) for rank in "01"]
    try:
        yield nodes
    finally:
        for node in nodes:
            node.crash()


@pytest.mark.wide
def test_a_killed_node_stops_the_other_and_a_restart_is_exact(tiny, tmp_path):
    model, data = tiny(), write_rows(tmp_path / "rows.jsonl", token_rows(20))
    run = tmp_path / 'it\'s "a" $$ ${local_rank} run'

    with two_nodes(model, data, run) as (first, second):
        wait_until(lambda: checkpoints(run) and logged(run) > checkpoints(run)[-1], first)
        assert second.crash() >= 3
        assert first.wait(60) == 1  # the job's own timeout
    assert (run / "status").read_text() == "failed\n"
    assert checkpoints(run)

    reached = logged(run)
    with two_nodes(model, data, run) as nodes:
        wait_until(lambda: logged(run) > reached, nodes[0])
        nodes[1].terminate()
        assert [node.wait(120) for node in nodes] == [75, 75]
    assert reached < checkpoints(run)[-1] == logged(run) < STEPS

    with two_nodes(model, data, run) as nodes:
        assert [node.wait(120) for node in nodes] == [0, 0]
    assert logged(run) == STEPS
    succeeds(*train_words(model, data, tmp_path / "whole", *SETTINGS))
    assert_same_run(run, tmp_path / "whole")


def test_a_lost_rank_is_reported_without_a_traceback(monkeypatch):
    def fail(*_):
        raise RuntimeError("[gloo/transport/tcp/pair.cc:545] Read error [127.0.0.1]:63171: Connection reset by peer.")

    world.join()
    monkeypatch.setattr("bridge.training.api.pretrain", fail)
    assert_refused(bridge("train", "pretrain"), "Another rank has died")
