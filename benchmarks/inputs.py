"""A workload's model and samples. They are seeded, so each contender's process makes the same ones."""

import functools
import itertools
import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.workloads import IMAGE_TOKEN, SMOLLM2_ID, Workload
from bridge import recipes
from bridge.data.clip import Clip
from bridge.data.sample import IGNORED, Sample, Visual
from bridge.models.pretrained import Pretrained
from bridge.training.config import Config
from bridge.training.inputs import open_data
from bridge.weights.initial import initial_weights
from bridge.weights.lazy import Store

SEED = Config().rng.seed


def open_model(work: Workload, folder: Path) -> Pretrained:
    files = {"config.json": work.config}
    if work.data == "clips":
        statistics = {"latents_mean": [0.0] * 16, "latents_std": [1.0] * 16}
        files = {"transformer/config.json": work.config, "vae/config.json": statistics}
    for name, values in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(values))
    model = Pretrained.open(folder)
    model.adopt(int("num_experts" in work.config), {})  # experts are named as `transformers` holds them in memory
    return model


def hf_weights(model: Pretrained) -> Store:
    std = model.config["initializer_range"] or model.config["hidden_size"] ** -0.5
    return initial_weights(model.table.hf_shapes, SEED, std)


def batches_of(work: Workload, model: Pretrained) -> list[list[Any]]:
    count = work.batch * work.steps
    if work.data == "chats" and work.chat_file:
        config = recipes.finetune(SMOLLM2_ID, seq_length=work.length)
        config.dataset.path = work.chat_file
        samples = open_data(config).feed.take(count)
    else:
        make = {"chats": _chat, "rows": _row, "packed": _packed, "images": _with_image, "clips": _clip}[work.data]
        samples = [make(work, model, np.random.default_rng([SEED, number])) for number in range(count)]
    return [list(batch) for batch in itertools.batched(samples, work.batch)]


def labels_of(sample: Sample) -> list[int]:
    return [IGNORED, *sample.targets[:-1].tolist()]


def _words(model: Pretrained, random: np.random.Generator, count: int) -> np.ndarray:
    """From a part of the vocabulary, which gives a model something to learn."""
    return random.integers(3, model.config["vocab_size"] // 8, size=count)


def _row(work: Workload, model: Pretrained, random: np.random.Generator) -> Sample:
    ids = _words(model, random, work.length)
    return Sample.from_labels(ids, ids, "row")


def _chat(work: Workload, model: Pretrained, random: np.random.Generator) -> Sample:
    """As long as a GSM8K problem with its answer, of which only the answer is learnt."""
    prompt, answer = (math.ceil(random.lognormal(math.log(size), spread)) for size, spread in ((86, 0.23), (120, 0.43)))
    shrink = 16 if work.is_tiny else 1
    ids = _words(model, random, min((prompt + answer) // shrink, work.length))
    return Sample.from_labels(ids, np.where(np.arange(len(ids)) < prompt // shrink, IGNORED, ids), "chat")


def _packed(work: Workload, model: Pretrained, random: np.random.Generator) -> Sample:
    """The last chat is cut where the row ends."""
    inputs, targets, room = [], [], work.length
    while room:
        chat = _chat(work, model, random)
        inputs.append(chat.inputs[:room])
        targets.append(np.append(chat.targets[: len(inputs[-1]) - 1], IGNORED))
        room -= len(inputs[-1])
    return Sample(np.concatenate(inputs), np.concatenate(targets), tuple(map(len, inputs)), "packed")


def _noise(random: np.random.Generator, *shape: int) -> torch.Tensor:
    return torch.from_numpy(random.standard_normal(shape, dtype=np.float32)).bfloat16()


def _with_image(work: Workload, model: Pretrained, random: np.random.Generator) -> Sample:
    ids, patches = _words(model, random, work.length), math.prod(work.grid)
    ids[1 : 1 + patches // 4] = IMAGE_TOKEN
    image = Visual(work.grid, functools.partial(torch.clone, _noise(random, patches, 1536)))
    return Sample.from_labels(ids, np.where(ids == IMAGE_TOKEN, IGNORED, ids), "image", [image])


def _clip(work: Workload, model: Pretrained, random: np.random.Generator) -> Clip:
    hf, caption = model.config, int(random.integers(60, 151))
    shape = (hf["in_channels"], *(size * side for size, side in zip(work.grid, hf["patch_size"], strict=True)))
    pair = _noise(random, *shape), _noise(random, caption, hf["text_dim"])
    return Clip(shape, caption, lambda: pair, "clip", int(random.integers(2**31)))
