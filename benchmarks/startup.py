"""Seconds from `bridge train` to the end of its first step, of four chats."""

import contextlib
import dataclasses
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.contenders import token_row
from benchmarks.inputs import batches_of, hf_weights, open_model
from benchmarks.report import Line, remark, verdict
from benchmarks.workloads import SMOLLM2_ID, Workload
from bridge.weights.hf_files import write_hf_files

_BATCH, _RANKS = 4, 4
_ONE_RANK_SECONDS, _ADDED_SECONDS = 15, 5


def measure_startup(work: Workload) -> list[Line]:
    """With a chat file, on the published model and its tokenizer. Otherwise on its shape, and on tokens."""
    with tempfile.TemporaryDirectory() as scratch:
        model, data = (SMOLLM2_ID, work.chat_file) if work.chat_file else _write_inputs(work, Path(scratch))
        command = [sys.executable, "-m", "bridge", "train", "finetune", "--hf-path", model, "--data-path", data]
        command += [f"train.global_batch_size={_BATCH}", "train.train_iters=100", "mixed_precision=bf16_mixed"]
        command += [f"dataset.cache_dir={scratch}/cache", *work.overrides]
        try:  # the first run warms the caches
            _, (one, one_step), (many, many_step) = (_first_step(command, ranks) for ranks in (1, 1, _RANKS))
        except ChildProcessError as error:
            return [remark("startup", "bridge", f"FAILED: {error}", is_fault=True)]
    alone = verdict(f"{one:.1f} s", str(_ONE_RANK_SECONDS), one <= _ONE_RANK_SECONDS)
    added = verdict(f"{many:.1f} s, which adds {many - one:.1f}", str(_ADDED_SECONDS), many - one <= _ADDED_SECONDS)
    return [
        remark("startup", "1 rank", f"{alone}; the step itself took {one_step:.1f} s"),
        remark("", f"{_RANKS} ranks", f"{added}; the step itself took {many_step:.1f} s"),
    ]


def _write_inputs(work: Workload, folder: Path) -> tuple[str, str]:
    model = open_model(dataclasses.replace(work, config=work.config | {"dtype": "bfloat16"}), folder / "model")
    weights = {name: dataclasses.replace(value, dtype=torch.bfloat16) for name, value in hf_weights(model).items()}
    write_hf_files(folder / "model", weights)
    rows = (json.dumps(token_row(sample)) + "\n" for batch in batches_of(work, model) for sample in batch)
    (folder / "chats.jsonl").write_text("".join(rows))
    return str(folder / "model"), str(folder / "chats.jsonl")


def _first_step(command: list[str], ranks: int) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as run, tempfile.TemporaryFile("w+") as log:
        metrics, start = Path(run, "metrics.jsonl"), time.perf_counter()
        words = [*command, "--nproc", str(ranks), f"checkpoint.save={run}"]
        process = subprocess.Popen(words, stdout=log, stderr=log, start_new_session=True)
        try:
            while not (metrics.exists() and metrics.stat().st_size):
                if process.poll() is not None:
                    log.seek(0)
                    raise ChildProcessError(log.read().strip().rpartition("\n")[2])
                time.sleep(0.05)
            return time.perf_counter() - start, json.loads(metrics.read_text().splitlines()[0])["seconds"]
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
