"""Bridge and its peers, training the same weights on the same batches in bf16, with clipping and fused AdamW.

bridge          Bridge's step, with the next one collated meanwhile as in its loop; also +fp8 and +vsa (at 0.9)
grouped/N       the Trainer with fp32 weights and autocast, on samples sorted by length and padded in N micro-batches
packed/N        the same, on N rows with no padding
loop/N          a plain loop on the `transformers` or `diffusers` model in bf16 with fp32 masters, in N micro-batches

A peer takes +compile, +flex (FlexAttention) and +eager (a loop over experts in place of `grouped_mm`). A loop takes
+bf16, which drops the masters. That is less work and another training, so no target is held against it.
"""

import functools
import itertools
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from benchmarks.inputs import SEED, batches_of, hf_weights, labels_of, open_model
from benchmarks.workloads import PAD_TOKEN, Workload
from bridge import recipes
from bridge.data.sample import IGNORED, Sample
from bridge.models.pipeline import TEXT_LENGTH
from bridge.models.pretrained import Pretrained
from bridge.peft import LoRA
from bridge.runtime.background import in_background
from bridge.runtime.device import current_device, peak_memory_gb, synchronize, upload
from bridge.runtime.megatron import import_quietly
from bridge.training.config import FP8
from bridge.training.overrides import apply_override
from bridge.weights.lazy import Box, Store

Batch = dict[str, torch.Tensor]
_BETAS = (0.9, 0.95)
_OPTIONS = {"fp8": f"mixed_precision={FP8}", "vsa": "model.vsa_sparsity=0.9"}
SPELLING = r"(grouped|packed)/[1-9]\d*(\+(compile|flex|eager))*|loop/[1-9]\d*(\+(compile|flex|eager|bf16))*"


class Step(NamedTuple):
    seconds: float
    tokens: int  # real ones
    loss: float
    flops: float
    memory_gb: float


class Contender:
    """Takes each step when the other end of the pipe says so, and sends back what it measured."""

    def __init__(self, work: Workload, name: str, pipe: Connection, folder: Path) -> None:
        self.work, self.pipe, self.folder = work, pipe, folder
        kind, *self.options = name.split("+")
        self.style, _, parts = kind.partition("/")
        self.micro = -(-work.batch // int(parts or 1))
        self.model = open_model(work, folder)
        self.batches = batches_of(work, self.model)
        self.backend = "eager" if work.is_tiny else "inductor"
        self._tokens = (
            sum(len(sample.inputs) if isinstance(sample, Sample) else work.length for sample in batch)
            for batch in self.batches
        )

    def run(self) -> None:
        {"bridge": _run_bridge, "loop": _run_loop, "grouped": _run_trainer, "packed": _run_trainer}[self.style](self)

    def begin_step(self) -> None:
        self.pipe.recv()
        synchronize()
        self._start = time.perf_counter()

    def end_step(self, loss: float, flops: float = 0) -> None:
        synchronize()
        self.pipe.send(Step(time.perf_counter() - self._start, next(self._tokens), loss, flops, peak_memory_gb()))


def _configured(it: Contender, options: Sequence[str] = ()) -> tuple[Any, Any]:
    import_quietly()
    from bridge.training.engine import provider_for

    work = it.work
    config = (recipes.lora if work.lora else recipes.finetune)(load_weights=False, seq_length=work.length)
    config.mixed_precision, config.train.micro_batch_size = "bf16_mixed", work.micro
    config.optimizer.weight_decay, config.optimizer.adam_beta1, config.optimizer.adam_beta2 = 0.0, *_BETAS
    config.model.moe_aux_loss_coeff = 0.0 if it.model.decoder.experts else None
    config.model.recompute_granularity = "full" if work.recomputes else None
    for override in [*map(_OPTIONS.__getitem__, options), *work.overrides]:
        apply_override(config, override)
    return config, provider_for(config, it.model)


def _run_bridge(it: Contender) -> None:
    config, provider = _configured(it, it.options)
    from bridge.training.engine import Engine

    weights = provider.fitted(it.model.table.to_megatron(hf_weights(it.model), ""))
    engine = Engine(config, provider, weights, adapter=config.peft and config.peft.plan(it.model.table, SEED))
    step = engine.prepare(it.batches[0])
    for iteration, samples in enumerate([*it.batches[1:], it.batches[0]], 1):
        it.begin_step()
        upcoming = in_background(functools.partial(engine.prepare, samples))
        loss = engine.train_step(iteration, step, it.work.lr).loss
        flops, step = step.work.forward_flops + step.work.backward_flops, upcoming.result()
        it.end_step(loss, flops)


def _fill(parameters: Sequence[tuple[str, torch.Tensor]], weights: Store) -> None:
    for name, parameter in parameters:
        weights[name].read(Box.whole(parameter.shape), parameter.data)


def _peer_model(it: Contender, dtype: torch.dtype) -> Any:
    model = it.model
    if model.decoder.makes_video:
        import diffusers

        with current_device():
            peer = getattr(diffusers, model.family.architecture).from_config(model.config.values)
        for name, parameter in peer.named_parameters():  # as `from_pretrained` does
            if not set(name.split(".")) & set(peer._keep_in_fp32_modules):
                parameter.data = parameter.data.to(dtype)
        if it.work.recomputes:
            peer.enable_gradient_checkpointing()
    else:
        import transformers

        kernels = {"attn_implementation": "flex_attention" if "flex" in it.options else "sdpa"}
        if model.decoder.experts:
            kernels["experts_implementation"] = "eager" if "eager" in it.options else "grouped_mm"
        with current_device():
            peer = getattr(transformers, model.family.architecture)._from_config(
                model.config.parsed, dtype=dtype, **kernels
            )
    _fill(list(peer.named_parameters()), hf_weights(model))
    return peer.train()


def _adapted(peer: Any, model: Pretrained, in_fp32: bool) -> Any:
    """With the factors that Bridge starts from."""
    import peft

    adapter, factors = (ours := LoRA()).plan(model.table, SEED)
    settings = peft.LoraConfig(r=ours.dim, lora_alpha=ours.alpha, target_modules="all-linear", task_type="CAUSAL_LM")
    peer = peft.get_peft_model(peer, settings, autocast_adapter_dtype=in_fp32)
    layers = {pair.a: peer.get_base_model().get_submodule(pair.name) for pair in adapter.pairs.values()}
    _fill([(name, layer.lora_A.default.weight) for name, layer in layers.items()], adapter.table.to_hf(factors))
    return peer


def _pad_on_the_right(rows: Sequence[dict[str, list[int]]]) -> Batch:
    """Which needs no mask under causal attention."""
    width = -(-max(len(row["input_ids"]) for row in rows) // 8) * 8
    return {
        key: torch.tensor([row[key] + [fill] * (width - len(row[key])) for row in rows])
        for key, fill in (("input_ids", PAD_TOKEN), ("labels", IGNORED))
    }


def token_row(sample: Sample) -> dict[str, list[int]]:
    return {"input_ids": sample.inputs.tolist(), "labels": labels_of(sample)}


def _run_trainer(it: Contender) -> None:
    import transformers

    work, compiles = it.work, "compile" in it.options
    peer = _peer_model(it, torch.bfloat16 if work.lora else torch.float32)
    peer = _adapted(peer, it.model, in_fp32=True) if work.lora else peer

    class Clock(transformers.TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            it.begin_step()

        def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
            it.end_step(float(logs["loss"]))
            it.begin_step()

    settings = transformers.TrainingArguments(
        str(it.folder / "trainer"),
        per_device_train_batch_size=it.micro,
        gradient_accumulation_steps=work.batch // it.micro,
        train_sampling_strategy="sequential",
        num_train_epochs=1,
        learning_rate=work.lr,
        lr_scheduler_type="constant",
        adam_beta1=_BETAS[0],
        adam_beta2=_BETAS[1],
        optim="adamw_torch_fused",
        bf16=True,
        use_cpu=current_device().type == "cpu",
        torch_compile_backend=it.backend if compiles else None,
        logging_steps=1,
        disable_tqdm=True,
        save_strategy="no",
        report_to=[],
    )
    batches, collate = it.batches, transformers.DataCollatorWithFlattening()
    if it.style == "grouped":
        batches, collate = [sorted(batch, key=lambda row: len(row.inputs)) for batch in batches], _pad_on_the_right
    rows = [token_row(sample) for batch in batches for sample in batch]
    transformers.Trainer(peer, settings, collate, rows, callbacks=[Clock()]).train()


def _text_task(it: Contender, peer: Any) -> tuple[Callable[[Sequence[Any]], Batch], Callable[[Batch], Any]]:
    def collate(samples: Sequence[Sample]) -> Batch:
        batch = _pad_on_the_right([token_row(sample) for sample in samples])
        if it.work.data == "packed":  # positions that start again tell `transformers` where documents do
            positions = [np.concatenate([np.arange(length) for length in sample.lengths]) for sample in samples]
            batch["position_ids"] = torch.from_numpy(np.stack(positions))
        if vision := it.model.decoder.vision:
            batch |= vision.hf_inputs(batch["input_ids"].numpy(), [sample.visuals[0] for sample in samples])
            batch["mm_token_type_ids"] = batch["mm_token_type_ids"][0]
        return batch | {"count": (batch["labels"][:, 1:] != IGNORED).sum()}

    return collate, lambda batch: peer(**batch).loss


def _video_task(it: Contender, peer: Any) -> tuple[Callable[[Sequence[Any]], Batch], Callable[[Batch], Any]]:
    """Bridge's own task draws the noise."""
    config, provider = _configured(it)
    from bridge.tasks.flow_matching import FlowMatching

    provider.initialize_model_parallel()
    task = FlowMatching(provider, config.diffusion)

    def collate(clips: Sequence[Any]) -> Batch:
        rows = []
        for clip in clips:
            (latent, text), draw = clip.load(), task.draw(clip)
            caption = torch.nn.functional.pad(text[: draw.text_length], (0, 0, 0, TEXT_LENGTH - draw.text_length))
            rows.append((*task.noised(latent, draw), torch.tensor(1000 * draw.noise_level), caption))
        noisy, target, time, text = map(torch.stack, zip(*rows, strict=True))
        count = torch.tensor(len(clips))
        return {"noisy": noisy.bfloat16(), "target": target, "time": time, "text": text, "count": count}

    def loss(batch: Batch) -> torch.Tensor:
        velocity = peer(batch["noisy"], batch["time"], batch["text"]).sample
        return torch.nn.functional.mse_loss(velocity.float(), batch["target"])

    return collate, loss


def _run_loop(it: Contender) -> None:
    peer = base = _peer_model(it, torch.bfloat16)
    if it.work.lora:
        peer = _adapted(base, it.model, in_fp32=False)
    if "compile" in it.options:  # layer by layer, which takes a minute where the whole model would take ten
        for module in base.modules():
            if type(module).__name__ in base._no_split_modules:
                module.compile(backend=it.backend)
        if not it.model.decoder.makes_video:
            base.loss_function = torch.compile(base.loss_function, backend=it.backend)
    collate, mean_loss = (_video_task if it.model.decoder.makes_video else _text_task)(it, peer)

    trained = [parameter for parameter in peer.parameters() if parameter.requires_grad]
    narrow = [] if "bf16" in it.options else [value for value in trained if value.dtype != torch.float32]
    masters = {parameter: parameter.detach().float() for parameter in narrow}
    if not it.work.lora:  # with all their digits, as Bridge's have, or early updates would round away
        _fill(
            [(name, masters[value]) for name, value in peer.named_parameters() if value in masters],
            hf_weights(it.model),
        )
    updated = [masters.get(parameter, parameter) for parameter in trained]
    optimizer = torch.optim.AdamW(updated, it.work.lr, _BETAS, weight_decay=0, fused=True)
    for samples in it.batches:
        batches = [collate(part) for part in itertools.batched(samples, it.micro)]
        counts, total = [int(batch.pop("count")) for batch in batches], 0
        it.begin_step()
        for batch, count in zip(batches, counts, strict=True):
            loss = mean_loss({key: upload(value) for key, value in batch.items()}) * (count / sum(counts))
            loss.backward()
            total += loss.detach()
        for parameter, master in masters.items():
            master.grad, parameter.grad = parameter.grad.float(), None
        torch.nn.utils.clip_grad_norm_(updated, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if masters:
            with torch.no_grad():
                torch._foreach_copy_(list(masters), list(masters.values()))
        it.end_step(float(total))
