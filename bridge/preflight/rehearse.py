"""Running a job's layout and settings on CPU ranks, with a shrunken model, beside one rank."""

import copy
import dataclasses
import functools
import os
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from bridge.data.order import BlendedFeed
from bridge.data.sample import Corpus
from bridge.errors import BridgeError
from bridge.models.families import launch_with_families
from bridge.preflight import layouts as keys
from bridge.preflight.agreement import STEPS, agrees, compare_runs, drift
from bridge.preflight.verify import TOLERANCES
from bridge.runtime.device import memory_bytes
from bridge.runtime.megatron import import_quietly
from bridge.training.checks import check_fit, check_without_data, resolved
from bridge.training.config import Config
from bridge.training.inputs import describe_model
from bridge.training.overrides import get_key
from bridge.weights.megatron_files import iteration_name

_RANK_BYTES, _MOST_RANKS_A_CORE = 0.45e9, 16
# The first key of each is the number of ranks that it takes.
_AXES = {
    "tensor parallelism (TP)": (keys.TP, keys.SP),
    "context parallelism (CP)": (keys.CP, keys.CP_COMM),
    "pipeline parallelism (PP)": (keys.PP, keys.VPP, *keys.END_STAGES),
    "expert parallelism (EP)": (keys.EP,),
    "expert tensor parallelism (ETP)": (keys.ETP,),
}


@dataclass
class Verdict:
    notes: list[str]  # how the rehearsal differs from the job
    differences: dict[str, float]  # relative, from one rank
    rounding: float | None  # of the first step in the job's own precision, from fp32
    rounding_tolerance: float
    culprits: list[str]

    @property
    def passes(self) -> bool:
        return agrees(self.differences) and (self.rounding or 0) <= self.rounding_tolerance

    def __str__(self) -> str:
        lines = [*self.notes, "Relative difference from one rank, in fp32:"]
        lines += [f"  {value:>8.1e}  {name}" for name, value in self.differences.items()]
        if self.rounding is not None:
            lines.append(f"  {self.rounding:>8.1e}  the first step in the job's own precision")
        if self.passes:
            return "\n".join([*lines, "PASS: this layout trains, saves, resumes and exports as one rank does."])
        return "\n".join([*lines, f"FAIL: the result is wrong under {' and under '.join(self.culprits)}."])


def rehearse(
    config: Config, gpus: int, task: Callable[[Any], Any] | None = None, tell: Callable[[str], object] = bool
) -> Verdict:
    """`tell` hears of each run as it starts."""
    if torch.cuda.is_available():
        raise BridgeError('A rehearsal runs on CPU. Set CUDA_VISIBLE_DEVICES="", as `bridge rehearse` does.')
    check_without_data(config := resolved(config), gpus)
    check_fit(config, model := describe_model(config))
    import_quietly()
    from bridge.preflight import shrinking

    most = min(int(memory_bytes() / _RANK_BYTES) - 4, _MOST_RANKS_A_CORE * len(os.sched_getaffinity(0)))
    arrangement, ranks = shrinking.shrink_layout(
        config.model, gpus, most, config.ddp.num_distributed_optimizer_instances > 1
    )
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"):
        small = shrinking.write_small_model(model, arrangement, Path(scratch, "model"), config.rng.seed)
        job = shrinking.small_job(config, model, small, arrangement, ranks, STEPS)
        samples, whose = shrinking.small_samples(config, model, small, STEPS * job.train.global_batch_size)
        notes = [f"Layout: {_describe(job, ranks)}."]
        if ranks < gpus:
            notes.append(f"It is shrunk, as the job's would not fit this machine: {_describe(config, gpus)}.")
        notes.append(f"Model: {small.decoder.layers} narrow layers of random weights. Samples: {whose}.")
        if config.model.transformer_impl != "local":
            notes.append("Transformer Engine needs a GPU, so Bridge's layers stand in. Check it with `bridge verify`.")
        if config.peft and config.peft.dropout:
            notes.append("peft.dropout is off, as its masks depend on the layout.")
        stage, precision = _Stage(Path(scratch), samples, task, tell), config.mixed_precision or "bf16_mixed"
        expected, found = stage.run(_only(job), 1), stage.run(job, ranks, precision)
        verdict = Verdict(notes, differences := compare_runs(found, expected), None, TOLERANCES[precision], [])
        is_right_in_fp32 = agrees(differences)
        if precision != "fp32":
            verdict.rounding = drift(found / precision, expected / "fp32", first_step=True)
            again = drift(found / f"{precision} resumed", found / precision)
            differences[f"the step after a resume in {precision}, from the same layout's own"] = again
        if not is_right_in_fp32:
            runs = ((name, stage.run(one, size)) for name, one, size in _single_axes(job, ranks))
            alone = [name for name, run in runs if not agrees(compare_runs(run, expected))]
            verdict.culprits = alone or ["these axes together, and under none alone"]
        elif not verdict.passes:
            verdict.culprits = [f"mixed_precision={precision}"]
    return verdict


def _describe(config: Config, ranks: int) -> str:
    sharding = (
        f", sharded in {config.ddp.num_distributed_optimizer_instances} replica(s)" * config.ddp.shards_parameters
    )
    return f"{' '.join(config.model.axes(ranks))} on {ranks} rank(s){sharding}"


def _only(job: Config, *kept: str, packs: bool = False) -> Config:
    """With none but these of its layout's keys."""
    job = keys.with_layout(job, {key: value for key, value in keys.ONE_RANK.items() if key not in kept})
    packs &= job.dataset.enable_in_batch_packing
    return dataclasses.replace(job, dataset=dataclasses.replace(job.dataset, enable_in_batch_packing=packs))


def _single_axes(job: Config, ranks: int) -> Iterator[tuple[str, Config, int]]:
    for name, kept in _AXES.items():
        if (size := get_key(job, kept[0]) or 1) > 1:
            yield name, _only(job, *kept), size
    if ranks > job.model.ranks_per_replica or job.ddp.shards_parameters:
        yield "data parallelism (DP)", _only(job, keys.SHARDING, keys.DISTRIBUTED), 2
    if job.model.recompute_granularity:
        yield "recomputation", _only(job, keys.RECOMPUTE, keys.METHOD, keys.LAYERS), 1
    yield "packing into micro-batches", _only(job, keys.MICRO_BATCH, packs=True), 1


@dataclass
class _Stage:
    folder: Path
    samples: Sequence[Any]
    task: Callable[[Any], Any] | None
    tell: Callable[[str], object]

    def run(self, job: Config, ranks: int, precision: str = "fp32") -> Path:
        self.tell(f"Training with {_describe(job, ranks)}.")
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        launch_with_families(functools.partial(_train, job, self.samples, self.task, folder, precision), ranks, 60)
        return folder


def _train(job: Config, samples: Sequence[Any], task: Any, folder: Path, precision: str) -> None:
    """A run, and its last step again from the checkpoint before. In fp32, and in the job's own precision."""
    warnings.simplefilter("ignore")
    for name in dict.fromkeys(["fp32", precision]):
        for run, load in ((name, None), (f"{name} resumed", str(folder / name / iteration_name(STEPS - 1)))):
            config = dataclasses.replace(copy.deepcopy(job), mixed_precision=name)
            config.checkpoint.save, config.checkpoint.load = str(folder / run), load
            train_on(config, samples, samples[:5] if run == "fp32" else [], task)


def train_on(config: Config, samples: Sequence[Any], validation: Sequence[Any], task: Any = None) -> None:
    """Collective. On these samples in their order, in place of the config's data."""
    from bridge.training.setup import train

    corpus = Corpus(BlendedFeed([samples], [1], None), len(samples), validation, "rehearsal")
    train(config, describe_model(config), task, time.time(), corpus)
