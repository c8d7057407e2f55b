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

import numpy as np
import torch

from bridge.data.order import BlendedFeed
from bridge.data.sample import Corpus
from bridge.errors import BridgeError
from bridge.models import layout
from bridge.models.config import ModelConfig
from bridge.models.families import launch_with_families
from bridge.preflight.verify import TOLERANCES
from bridge.runtime.device import memory_bytes
from bridge.runtime.megatron import import_quietly
from bridge.training.api import check_without_data, resolved
from bridge.training.checks import check_task
from bridge.training.config import Config, DdpConfig
from bridge.training.inputs import describe_model
from bridge.training.report import read_metrics
from bridge.training.run_folder import EXPORT
from bridge.weights.hf_files import read_hf_files
from bridge.weights.lazy import Store
from bridge.weights.megatron_files import iteration_name, read_megatron_files

STEPS, TOLERANCE = 3, 1e-3
_RANK_BYTES, _MOST_RANKS_A_CORE = 0.45e9, 16
_MOMENT = "optimizer.state.exp_avg."


@dataclass
class Verdict:
    notes: list[str]  # how the rehearsal differs from the job
    differences: dict[str, float]  # relative, from one rank
    rounding: float | None  # of the first step in the job's own precision, from fp32
    rounding_tolerance: float
    culprits: list[str]

    @property
    def passes(self) -> bool:
        return _agrees(self.differences) and (self.rounding or 0) <= self.rounding_tolerance

    def __str__(self) -> str:
        lines = [*self.notes, "Relative difference from one rank, in fp32:"]
        lines += [f"  {value:>8.1e}  {name}" for name, value in self.differences.items()]
        if self.rounding is not None:
            lines.append(f"  {self.rounding:>8.1e}  the first step in the job's own precision")
        if self.passes:
            return "\n".join([*lines, "PASS: this layout trains, saves, resumes and exports as one rank does."])
        return "\n".join([*lines, f"FAIL: the result is wrong under {' and under '.join(self.culprits)}."])


def _agrees(differences: dict[str, float]) -> bool:
    return all(value <= TOLERANCE for value in differences.values())  # and so none is NaN


def rehearse(config: Config, gpus: int, task: Callable[[Any], Any] | None = None, most_ranks: int = 0) -> Verdict:
    if torch.cuda.is_available():
        raise BridgeError('A rehearsal runs on CPU. Set CUDA_VISIBLE_DEVICES="", as `bridge rehearse` does.')
    check_without_data(config := resolved(config), gpus)
    layout.check_model(config.model, (model := describe_model(config)).decoder)
    check_task(config, model)
    import_quietly()
    from bridge.preflight import shrinking

    most = most_ranks or min(int(memory_bytes() / _RANK_BYTES) - 4, _MOST_RANKS_A_CORE * len(os.sched_getaffinity(0)))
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
        stage, precision = _Stage(Path(scratch), samples, task), config.mixed_precision or "bf16_mixed"
        expected, found = stage.run(_on_layout(job, {}), 1), stage.run(job, ranks, precision)
        verdict = Verdict(notes, differences := _compare(found, expected), None, TOLERANCES[precision], [])
        if precision != "fp32":
            verdict.rounding = _drift(found / precision, expected / "fp32", first_step=True)
            differences[f"the step after a resume in {precision}, from the same layout's own"] = _drift(
                found / f"{precision} resumed", found / precision
            )
        if not _agrees(_compare(found, expected)):
            alone = (
                name
                for name, one, size in _single_axes(job, ranks)
                if not _agrees(_compare(stage.run(one, size), expected))
            )
            verdict.culprits = list(alone) or ["these axes together, and under none alone"]
        elif not verdict.passes:
            verdict.culprits = [f"mixed_precision={precision}"]
    return verdict


def _describe(config: Config, ranks: int) -> str:
    model, ddp = config.model, config.ddp
    sizes = {"TP": model.tensor_model_parallel_size, "CP": model.context_parallel_size}
    sizes |= {"PP": model.pipeline_model_parallel_size, "VPP": model.chunks_per_rank}
    sizes |= {"EP": model.expert_model_parallel_size, "DP": ranks // model.ranks_per_replica}
    sharding = f", sharded in {ddp.num_distributed_optimizer_instances} replica(s)" * ddp.shards_parameters
    return " ".join([*(f"{axis}={size}" for axis, size in sizes.items() if size > 1), f"on {ranks} rank(s){sharding}"])


_LAYOUT_KEYS = ("parallel", "pipeline_stage", "recompute", "cp_comm_type")


def _on_layout(job: Config, kept: dict[str, Any], ddp: DdpConfig | None = None) -> Config:
    """With only these of its layout's keys, and one sample in each micro-batch."""
    plain = {
        name: value
        for name, value in dataclasses.asdict(ModelConfig()).items()
        if any(word in name for word in _LAYOUT_KEYS)
    }
    job = dataclasses.replace(
        copy.deepcopy(job), model=dataclasses.replace(job.model, **plain | kept), ddp=ddp or DdpConfig()
    )
    job.dataset.enable_in_batch_packing, job.train.micro_batch_size = False, 1
    return job


def _single_axes(job: Config, ranks: int) -> Iterator[tuple[str, Config, int]]:
    values = dataclasses.asdict(job.model)

    def only(*words: str) -> Config:
        return _on_layout(job, {name: values[name] for name in values if any(word in name for word in words)})

    for name, words, size in (
        ("tensor parallelism (TP)", ("tensor_model", "sequence_parallel"), job.model.tensor_model_parallel_size),
        ("context parallelism (CP)", ("context_parallel", "cp_comm"), job.model.context_parallel_size),
        ("pipeline parallelism (PP)", ("pipeline",), job.model.pipeline_model_parallel_size),
        ("expert parallelism (EP)", ("expert_model",), job.model.expert_model_parallel_size),
    ):
        if size > 1:
            yield name, only(*words), size
    if ranks > job.model.ranks_per_replica or job.ddp.shards_parameters:
        yield (
            "data parallelism (DP)",
            _on_layout(job, {}, dataclasses.replace(job.ddp, num_distributed_optimizer_instances=1)),
            2,
        )
    if job.model.recompute_granularity:
        yield "recomputation", only("recompute"), 1
    yield "packing into micro-batches", dataclasses.replace(only(), dataset=job.dataset, train=job.train), 1


@dataclass
class _Stage:
    folder: Path
    samples: Sequence[Any]
    task: Callable[[Any], Any] | None

    def run(self, job: Config, ranks: int, precision: str = "fp32") -> Path:
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        launch_with_families(functools.partial(self._train, job, folder, precision), ranks, 60)
        return folder

    def _train(self, job: Config, folder: Path, precision: str) -> None:
        """A run, and its last step again from the checkpoint before. In fp32, and in the job's own precision."""
        from bridge.training.setup import train

        for name in dict.fromkeys(["fp32", precision]):
            for run, load in ((name, None), (f"{name} resumed", str(folder / name / iteration_name(STEPS - 1)))):
                config = dataclasses.replace(copy.deepcopy(job), mixed_precision=name)
                config.checkpoint.save, config.checkpoint.load = str(folder / run), load
                validation = self.samples[:5] if run == "fp32" else []
                feed = BlendedFeed([self.samples], [1], None)
                train(config, self.task, time.time(), Corpus(feed, len(self.samples), validation, "rehearsal"))


def _drift(
    found: Path, expected: Path, names: Sequence[str] = ("loss", "grad_norm"), first_step: bool = False
) -> float:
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


def _compare(found: Path, expected: Path) -> dict[str, float]:
    def moments(run: Path) -> Store:
        return {
            key: t for key, t in read_megatron_files(run / iteration_name(STEPS)).items() if key.startswith(_MOMENT)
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
        "the loss, in training and validation": _drift(whole, expected, ["loss"]),
        "the gradient's norm": _drift(whole, expected, ["grad_norm"]),
        "the step after a resume": _drift(resumed, expected),
        "each parameter's gradient, as the optimizer has averaged it": _worst(moments(resumed), moments(expected)),
        "the exported weights": _worst(export(resumed), export(expected)),
    }
