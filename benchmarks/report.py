"""One table of results, each beside its target."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import torch
import transformers

from benchmarks.race import Result
from benchmarks.workloads import Workload

FIGURES = {
    "speed": "{:.2f}x the peer",
    "memory": "{:.0%} of its memory",
    "gemm": "{:.0%} of GEMM",
    "tokens": "{:,.0f} tokens/s",
    "tflops": "{:,.0f} TFLOP/s",
}
_TOLERANCE, _FP8_TOLERANCE = 0.01, 0.03  # of any step's loss, relative to Bridge's in bf16
_COLUMNS = "{:<12}{:<21}{:>9}{:>9}{:>7}{:>9}{:>9}{:>9}  {}"


class Line(NamedTuple):
    text: str
    is_fault: bool = False  # a failure or a disagreement; a missed target is none


def header() -> str:
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else f"{torch.get_num_threads()} CPU threads"
    columns = _COLUMNS.format("", "", "tokens/s", "TFLOP/s", "GiB", "1st loss", "last", "gap", "")
    return f"{device}, torch {torch.__version__}, transformers {transformers.__version__}\n{columns.rstrip()}"


def remark(row: str, name: str, text: str, is_fault: bool = False) -> Line:
    return Line(f"{row:<12}{name:<21}{text}", is_fault)


def verdict(figure: str, target: str, is_met: bool) -> str:
    return f"{figure} (target {target}: {'met' if is_met else 'MISSED'})"


def lines_of(row: str, work: Workload, heat: Sequence[Result]) -> list[Line]:
    """A heat's first result is Bridge's in bf16."""
    finished = [result for result in heat if not result.failure]
    peers = [result for result in finished if result.name not in work.targets and "+bf16" not in result.name]
    best = max(peers, key=lambda result: result.per_second("tokens"), default=None)
    lines = [Line(f"{row:<12}{work.title}{' (shrunk)' * work.is_tiny}")]
    for result in heat:
        if result.failure:
            lines.append(remark("", result.name, f"FAILED: {result.failure}", is_fault=True))
            continue
        losses, tflops = [step.loss for step in result.steps], result.per_second("flops") / 1e12
        gap = _gap(result, heat[0])
        is_fault = not all(map(math.isfinite, losses))
        is_fault |= gap is not None and gap > (_FP8_TOLERANCE if "+fp8" in result.name else _TOLERANCE)
        notes = ["LOSSES DISAGREE"] * is_fault
        if result.name in work.targets:
            notes += _verdicts(work.targets[result.name], result, best)
        elif not heat[0].failure:
            kind = "the peer" if result is best else "no fp32 masters" if "+bf16" in result.name else "slower"
            notes.append(f"{kind}; Bridge is {heat[0].per_second('tokens') / result.per_second('tokens'):.2f}x")
        text = _COLUMNS.format(
            *("", result.name, f"{result.per_second('tokens'):,.0f}", f"{tflops:.3g}" if tflops else ""),
            *(f"{result.steps[-1].memory_gb:.1f}", f"{losses[0]:.4f}", f"{losses[-1]:.4f}"),
            *("" if gap is None else f"{gap:.1e}", "; ".join(notes)),
        )
        lines.append(Line(text, is_fault))
    return lines


def _gap(result: Result, ours: Result) -> float | None:
    """Sparse attention is another function, and without masters only the first step is the same."""
    if result is ours or ours.failure or "+vsa" in result.name:
        return None
    pairs = list(zip(result.steps, ours.steps, strict=True))[: 1 if "+bf16" in result.name else None]
    return max(abs(theirs.loss / own.loss - 1) for theirs, own in pairs)


def _verdicts(targets: dict[str, float], ours: Result, peer: Result | None) -> list[str]:
    figures = {"tokens": ours.per_second("tokens"), "tflops": ours.per_second("flops") / 1e12}
    if ours.gemm_tflops:
        figures["gemm"] = figures["tflops"] / (gemm := statistics.median(ours.gemm_tflops))
    if peer:
        figures["speed"] = figures["tokens"] / peer.per_second("tokens")
        figures["memory"] = ours.steps[-1].memory_gb / peer.steps[-1].memory_gb
    notes = []
    for name, target in targets.items():
        if name not in figures:
            notes.append(f"no peer for {name}")
            continue
        figure, is_met = figures[name], figures[name] <= target if name == "memory" else figures[name] >= target
        text = FIGURES[name].format(figure) + (f" at {gemm * 1e3:.0f} GFLOP/s" if name == "gemm" else "")
        notes.append(verdict(text, FIGURES[name].format(target).split()[0], is_met))
    return notes
