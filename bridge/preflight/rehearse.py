"""Running a job's layout and settings on CPU ranks, with a shrunken model, beside one rank."""

import copy
import dataclasses
import functools
import logging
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

from bridge.data.config import DatasetConfig
from bridge.data.order import BlendedFeed
from bridge.data.sample import Corpus
from bridge.errors import BridgeError
from bridge.models import layout
from bridge.models.config import ModelConfig
from bridge.models.families import launch_with_families
from bridge.models.pretrained import Pretrained
from bridge.runtime.device import memory_bytes
from bridge.runtime.megatron import import_quietly
from bridge.training.checks import check_config, check_task
from bridge.training.config import CheckpointConfig, Config, DdpConfig, LoggerConfig, ProfilingConfig, SamplingConfig
from bridge.training.inputs import describe_model, open_data
from bridge.training.overrides import normalised
from bridge.training.report import read_metrics
from bridge.training.run_folder import EXPORT
from bridge.weights.hf_files import read_hf_files
from bridge.weights.lazy import Store
from bridge.weights.megatron_files import iteration_name, read_megatron_files

STEPS, TOLERANCE, ROUNDING_TOLERANCE = 3, 1e-3, 0.1
_RANK_BYTES, _MOST_RANKS_A_CORE = 0.45e9, 16
_MOMENT = "optimizer.state.exp_avg."


@dataclass
class Verdict:
    notes: list[str]  # how the rehearsal differs from the job
    differences: dict[str, float]  # relative, from one rank
    rounding: float | None  # of the first step in the job's own precision, from fp32
    culprits: list[str]

    @property
    def passes(self) -> bool:
        return _agrees(self.differences) and (self.rounding or 0) <= ROUNDING_TOLERANCE

    def __str__(self) -> str:
        lines = [*self.notes, "Relative difference from one rank, in fp32:"]
        lines += [f"  {value:>8.1e}  {name}" for name, value in self.differences.items()]
        if self.rounding is not None:
            lines.append(f"  {self.rounding:>8.1e}  the first step in the job's own precision")
        if self.passes:
            return "\n".join([*lines, "PASS: this layout trains, saves, resumes and exports as one rank does."])
        return "\n".join(
            [*lines, f"FAIL: the result differs from one rank's under {' and under '.join(self.culprits)}."]
        )


def _agrees(differences: dict[str, float]) -> bool:
    return all(value <= TOLERANCE for value in differences.values())  # and so none is NaN


def rehearse(config: Config, gpus: int, task: Callable[[Any], Any] | None = None, most_ranks: int = 0) -> Verdict:
    if torch.cuda.is_available():
        raise BridgeError('A rehearsal runs on CPU. Set CUDA_VISIBLE_DEVICES="", as `bridge rehearse` does.')
    config, notes = normalised(config), []
    if config.model.transformer_impl != "local":
        notes.append("Transformer Engine needs a GPU, so Bridge's own layers stand in. Check it with `bridge verify`.")
        config.model.transformer_impl = "local"
    check_config(config, gpus)
    layout.check_model(config.model, (model := describe_model(config)).decoder)
    check_task(config, model)
    import_quietly()
    from bridge.preflight import shrinking

    most = most_ranks or min(int(memory_bytes() / _RANK_BYTES) - 4, _MOST_RANKS_A_CORE * len(os.sched_getaffinity(0)))
    arrangement, ranks = shrinking.shrink_layout(config.model, gpus, most)
    notes.append(f"Layout: {_describe(arrangement, ranks)}.")
    if ranks < gpus:
        notes[-1] += f" The job's, {_describe(config.model, gpus)}, would not fit this machine."
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"):
        small = shrinking.write_small_model(model, arrangement, Path(scratch, "model"), config.rng.seed)
        job = _small_job(config, arrangement, ranks, small)
        samples, whose = _samples(config, model, small, STEPS * job.train.global_batch_size)
        notes.append(f"Model: {small.decoder.layers} narrow layers of random weights. Samples: {whose}.")
        if config.peft and config.peft.dropout:
            notes.append("peft.dropout is off, as its masks depend on the layout.")
        stage = _Stage(Path(scratch), samples, task)
        expected = stage.run(_on_layout(job, {}), 1)
        found = stage.run(job, ranks, precision=config.mixed_precision or "bf16_mixed")
        differences = _compare(found, expected)
        rounding = _drift(found / "rounded", expected / "first") if (found / "rounded").exists() else None
        verdict = Verdict(notes, differences, rounding, [])
        if not _agrees(differences):
            alone = (
                name
                for name, one, size in _single_axes(job, ranks)
                if not _agrees(_compare(stage.run(one, size), expected))
            )
            verdict.culprits = list(alone) or ["these axes together, and under none alone"]
        elif not verdict.passes:
            verdict.culprits = [f"mixed_precision={config.mixed_precision or 'bf16_mixed'}"]
    return verdict


def _describe(model: ModelConfig, ranks: int) -> str:
    sizes = {"TP": model.tensor_model_parallel_size, "CP": model.context_parallel_size}
    sizes |= {"PP": model.pipeline_model_parallel_size, "VPP": model.chunks_per_rank}
    sizes |= {"EP": model.expert_model_parallel_size, "DP": ranks // model.ranks_per_replica}
    return " ".join([*(f"{axis}={size}" for axis, size in sizes.items() if size > 1), f"on {ranks} rank(s)"])


def _small_job(config: Config, arrangement: ModelConfig, ranks: int, small: Pretrained) -> Config:
    """The job without its outputs, and with steps that are large enough for a wrong update to show."""
    job, replace = copy.deepcopy(config), dataclasses.replace
    job.model = replace(arrangement, hf_path=small.path, hf_config={}, load_weights=True)
    job.model.seq_length = None if small.decoder.makes_video else 96
    if job.model.recompute_num_layers:
        job.model.recompute_num_layers = min(job.model.recompute_num_layers, 2)
    if not config.model.load_weights and small.decoder.experts:  # the defaults from random weights
        for name in layout.BALANCING[: 1 + small.decoder.experts.has_bias]:
            setattr(job.model, name, 1e-3 if (value := getattr(job.model, name)) is None else value)
    size = min(config.train.global_batch_size, max(6, 2 * ranks // arrangement.ranks_per_replica + 1))
    job.train = type(job.train)(STEPS, global_batch_size=size, micro_batch_size=config.train.micro_batch_size)
    job.optimizer = replace(job.optimizer, lr=1e-3, min_lr=None, adam_eps=max(job.optimizer.adam_eps, 1e-5))
    job.scheduler = type(job.scheduler)(lr_warmup_iters=0)
    job.dataset = DatasetConfig(enable_in_batch_packing=config.dataset.enable_in_batch_packing)
    job.checkpoint = CheckpointConfig(async_save=config.checkpoint.async_save, save_interval=STEPS - 1)
    job.logger, job.profiling, job.sampling = (
        LoggerConfig(logging_level=logging.ERROR),
        ProfilingConfig(),
        SamplingConfig(),
    )
    if job.peft:
        job.peft.dropout, job.peft.pretrained_adapter = 0.0, None
    replicas = ranks // (arrangement.tensor_model_parallel_size * arrangement.pipeline_model_parallel_size)
    if (
        replicas % job.ddp.num_distributed_optimizer_instances
        or replicas == job.ddp.num_distributed_optimizer_instances
    ):
        job.ddp.num_distributed_optimizer_instances = (
            2 - replicas % 2 if job.ddp.num_distributed_optimizer_instances > 1 else 1
        )
    return job


def _samples(config: Config, model: Pretrained, small: Pretrained, count: int) -> tuple[Sequence[Any], str]:
    from bridge.preflight.reference import probe_samples
    from bridge.preflight.shrinking import SAMPLE_TOKENS, shorten
    from bridge.preflight.video_reference import probe_clips

    random = np.random.default_rng(seed := config.rng.seed)
    if config.dataset.path or config.dataset.blend:
        theirs = open_data(config, model).feed.take(count)
        return [shorten(sample, model, small, random) for sample in theirs], "the job's first, shortened"
    probes = (
        probe_clips(small, count, seed)
        if small.decoder.makes_video
        else probe_samples(small, count, SAMPLE_TOKENS, seed)
    )
    return [shorten(sample, small, small, random) for sample in probes], "synthetic"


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
        """A run, its last step again from the checkpoint before, and one step in the job's own precision."""
        from bridge.training.setup import train

        def part(name: str, mixed_precision: str = "fp32", load: str | None = None, steps: int = STEPS) -> None:
            config = dataclasses.replace(copy.deepcopy(job), mixed_precision=mixed_precision)
            config.checkpoint.save, config.checkpoint.load, config.train.train_iters = str(folder / name), load, steps
            corpus: Corpus[Any] = Corpus(BlendedFeed([self.samples], [1], None), len(self.samples), [], "rehearsal")
            train(config, self.task, time.time(), corpus)

        part("first")
        part("resumed", load=str(folder / "first" / iteration_name(STEPS - 1)))
        if precision != "fp32":
            part("rounded", precision, steps=1)


def _drift(found: Path, expected: Path, names: Sequence[str] = ("loss", "grad_norm")) -> float:
    theirs = {record["iteration"]: record for record in read_metrics(expected)}
    pairs = np.array([(step[name], theirs[step["iteration"]][name]) for step in read_metrics(found) for name in names])
    return float((abs(pairs[:, 0] - pairs[:, 1]) / abs(pairs[:, 1]).clip(1e-30)).max())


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
        files = (run / EXPORT).rglob("*.safetensors")
        return {f"{file.name} {key}": t for file in files for key, t in read_hf_files(file.parent, [file.name]).items()}

    whole, resumed, expected = found / "first", found / "resumed", expected / "first"
    return {
        "the loss": _drift(whole, expected, ["loss"]),
        "the gradient's norm": _drift(whole, expected, ["grad_norm"]),
        "the step after a resume": _drift(resumed, expected),
        "each parameter's gradient, as the optimizer has averaged it": _worst(moments(resumed), moments(expected)),
        "the exported weights": _worst(export(resumed), export(expected)),
    }
