"""How far finished runs are from each other: in their logs, their optimizer state and their exports."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from bridge.training.report import read_metrics
from bridge.training.run_folder import EXPORT
from bridge.weights.checkpoint import MOMENT_PREFIX
from bridge.weights.hf_files import read_hf_files
from bridge.weights.lazy import Store
from bridge.weights.megatron_files import iteration_name, read_megatron_files

STEPS, TOLERANCE = 3, 1e-3


def agrees(differences: dict[str, float]) -> bool:
    return all(value <= TOLERANCE for value in differences.values())  # and so none is NaN


def drift(found: Path, expected: Path, names: Sequence[str] = ("loss", "grad_norm"), first_step: bool = False) -> float:
    theirs = {(record["split"], record["iteration"]): record for record in read_metrics(expected)}
    records = read_metrics(found)[: 1 if first_step else None]
    values = [(step[name], theirs[step["split"], step["iteration"]][name]) for step in records for name in names]
    mine, reference = np.array([pair for pair in values if pair[0] is not None]).T
    return float((abs(mine - reference) / abs(reference).clip(1e-30)).max())


def _worst(found: Store, expected: Store) -> float:
    """A tensor that is tiny beside the others holds mostly rounding, so it is measured against them."""
    if found.keys() != expected.keys():
        return float("inf")
    pairs = ((found[key].load().double(), tensor.load().double()) for key, tensor in expected.items())
    errors, sizes = torch.tensor([((mine - theirs).norm(), theirs.norm()) for mine, theirs in pairs]).T
    return float((errors / sizes.clamp(min=1e-3 * float(sizes.max()) + 1e-30)).max())


def compare_runs(found: Path, expected: Path) -> dict[str, float]:
    """Each folder holds a run named `fp32`. `found` also has its last step again, as `fp32 resumed`."""

    def moments(run: Path) -> Store:
        return {
            key: t
            for key, t in read_megatron_files(run / iteration_name(STEPS)).items()
            if key.startswith(MOMENT_PREFIX)
        }

    def export(run: Path) -> Store:
        files = run.glob(f"{EXPORT}*/**/*.safetensors")
        return {
            f"{file.relative_to(run)} {key}": t
            for file in files
            for key, t in read_hf_files(file.parent, [file.name]).items()
        }

    whole, resumed, expected = found / "fp32", found / "fp32 resumed", expected / "fp32"
    return {
        "the loss, in training and validation": drift(whole, expected, ["loss"]),
        "the gradient's norm": drift(whole, expected, ["grad_norm"]),
        "the step after a resume": drift(resumed, expected),
        "each parameter's gradient, as the optimizer has averaged it": _worst(moments(resumed), moments(expected)),
        "the exported weights": _worst(export(resumed), export(expected)),
    }
