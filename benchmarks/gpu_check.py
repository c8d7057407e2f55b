"""The GPU's parity tests and benchmarks, in parts of under 8 minutes each, as one table. Run by `make gpu-check`.

It needs no network, and only the checkout beside Bridge's dependencies, pytest, `peft` and `diffusers`.
"""

import argparse
import collections
import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile

import torch

from benchmarks.race import race
from benchmarks.report import Line, header, lines_of, remark
from benchmarks.workloads import GPU_ROWS, contenders_of, tiny

PART_SECONDS = 450
_CUDA, _ON_RANKS = "tests/gpu/test_cuda.py", "test_layouts"
TESTS = {
    "kernels": [_CUDA, "-k", f"not test_parity and not {_ON_RANKS}"],
    "parity": [_CUDA, "-k", "test_parity"],
    "layouts": [_CUDA, "-k", _ON_RANKS],
    "sparse": ["tests/gpu/test_sparse_attention.py"],
    "engine": ["tests/gpu/test_transformer_engine.py"],
}
# All are collected, and those run that are quick on CPU.
_REHEARSED_TESTS = {"parity": ["tests/gpu", "-k", "test_ring or test_fp8_follows or test_parity_of_wan"]}


def run_tests(part: str, selection: list[str], device: str) -> list[Line]:
    environment = os.environ | {"BRIDGE_TEST_DEVICE": device, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-u", "-m", "pytest", "-vv", "--tb=short", "--color=no", "-p", "no:cacheprovider"]
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen([*command, *selection], stdout=log, env=environment, start_new_session=True)
        try:
            code = process.wait(PART_SECONDS)
        except subprocess.TimeoutExpired:
            code = None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with any ranks that it left on the GPU
        log.seek(0)
        output = log.read()
    outcomes = re.findall(r"^\S+::(.+?) (?:<- \S+ )?(PASSED|FAILED|ERROR|SKIPPED)\b", output, re.MULTILINE)
    counts = collections.Counter(outcome.lower() for _, outcome in outcomes)
    summary = [f"{count} {outcome}" for outcome, count in counts.items()]
    if code != 0:
        print(output, file=sys.stderr)
        summary.append("FAILED: " + ("too slow" if code is None else f"pytest's exit status is {code}"))
    failures = [remark("", "", f"{outcome} {name}") for name, outcome in outcomes if outcome in ("FAILED", "ERROR")]
    return [remark(part, "tests", ", ".join(summary), is_fault=code != 0), *failures]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=[*TESTS, *GPU_ROWS], help="all by default")
    parser.add_argument("--rehearse", action="store_true", help="on CPU, at tiny sizes")
    args = parser.parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"
    if args.rehearse:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif not torch.cuda.is_available():
        sys.exit(f"The torch of {sys.executable} sees no GPU. Set PYTHON, or run `make gpu-check-rehearsal`.")
    tests, lines = _REHEARSED_TESTS if args.rehearse else TESTS, []
    for part in args.parts or [*tests, *GPU_ROWS]:
        print(f"Running {part}", file=sys.stderr, flush=True)
        if part in GPU_ROWS:
            work = tiny(GPU_ROWS[part]) if args.rehearse else GPU_ROWS[part]
            (heat,) = race(work, contenders_of(work, None), PART_SECONDS)
            lines += lines_of(part, work, heat)
        else:
            lines += run_tests(part, (TESTS | tests)[part], "rehearsal" if args.rehearse else "cuda")
    print(header(), *(line.text for line in lines), sep="\n")
    sys.exit(any(line.is_fault for line in lines))


if __name__ == "__main__":
    main()
