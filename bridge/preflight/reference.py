"""The judge: a model's Hugging Face implementation, in fp32 on CPU, one sample at a time."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers

from bridge.data.sample import IGNORED, Sample
from bridge.models.pretrained import Pretrained
from bridge.models.provider import Provider
from bridge.weights.hf_files import weight_files, write_hf_files
from bridge.weights.output import write_files


class Observed(NamedTuple):
    losses: torch.Tensor  # for every token of the samples, and 0 where there is no target
    outputs: dict[str, torch.Tensor]  # by layer


def probe_samples(model: Pretrained, count: int, seq_length: int, seed: int) -> list[Sample]:
    """Uneven lengths and masks. Only the longest sample's last token counts, which leaves some ranks with none."""
    random = np.random.default_rng(seed)
    samples = []
    for number in range(count):
        length = int(random.integers(min(3, seq_length), seq_length + 1)) if number else seq_length
        ids = random.integers(model.config["vocab_size"], size=length)
        if (pad := model.config["pad_token_id"]) is not None:
            ids[0] = pad % model.config["vocab_size"]
        counts = random.random(length) < 0.6 if number else np.arange(length) == length - 1
        samples.append(Sample.from_labels(ids, np.where(counts & (number != 2), ids, IGNORED), f"probe {number}"))
    return samples


def load_reference(provider: Provider) -> Any:
    source = provider.source
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        if not provider.load_weights or not weight_files(folder := source.weights_folder()):
            write_hf_files(folder := Path(scratch), source.table.to_hf(provider.starting_weights()))
            write_files(folder, source.assets())
        return transformers.AutoModelForCausalLM.from_pretrained(
            folder, config=source.config.parsed, dtype=torch.float32, attn_implementation="sdpa"
        )


def run_reference(model: Any, samples: Sequence[Sample]) -> Observed:
    """Leaves the gradient of the sum of the losses in the model."""
    outputs: dict[str, list[torch.Tensor]] = {}
    for name, module in model.named_modules():
        if type(module).__name__.endswith("DecoderLayer"):
            record = outputs[name] = []
            module.register_forward_hook(lambda _, __, output, record=record: record.append(output[0].detach()))
    losses = []
    for sample in samples:
        logits = model(torch.from_numpy(sample.inputs)[None], use_cache=False).logits[0]
        loss = torch.nn.functional.cross_entropy(logits, torch.from_numpy(sample.targets), reduction="none")
        loss.sum().backward()
        losses.append(loss.detach())
    return Observed(torch.cat(losses), {name: torch.cat(parts) for name, parts in outputs.items()})
