"""Adapters in `peft`'s own files."""

import dataclasses
import json
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import torch

from bridge.errors import BridgeError
from bridge.weights.adapter import Adapter, LoraSettings, Pair, candidates
from bridge.weights.config_files import read_json
from bridge.weights.hf_files import SafetensorsWriter, read_hf_files
from bridge.weights.lazy import LazyTensor, Store
from bridge.weights.table import Part, Rule, Table

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# Each makes an adapter more than two factors on the unchanged base.
_UNSUPPORTED = (
    *("use_dora", "lora_bias", "fan_in_fan_out", "modules_to_save", "layer_replication", "trainable_token_indices"),
    *("alora_invocation_tokens", "use_qalora", "arrow_config", "use_bdlora", "kasa_config"),
)


def _names(name: str, among: Collection[str]) -> tuple[str, str]:
    """Of a pair's A and B. `peft` wraps the experts' module once for each parameter, with the last outermost."""
    module, _, parameter = name.rpartition(".")
    if module.endswith(".experts"):
        name = module + ".base_layer" * (parameter == "gate_up_proj" and f"{module}.down_proj" in among)
    return f"base_model.model.{name}.lora_A.weight", f"base_model.model.{name}.lora_B.weight"


def _to_peft(adapter: Adapter, pair: Pair, a: torch.Tensor, b: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """For experts, A is [expert x rank, in] and B is [out, rank x expert]."""
    a, b = (b.mT, a.mT) if adapter.is_flipped(pair) else (a, b)
    return (a.flatten(0, 1), b.permute(1, 2, 0).flatten(1)) if pair.experts else (a, b)


def _from_peft(adapter: Adapter, pair: Pair, a: torch.Tensor, b: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    if pair.experts:
        a, b = a.unflatten(0, (-1, pair.rank)), b.unflatten(1, (pair.rank, -1)).permute(2, 0, 1)
    return (b.mT, a.mT) if adapter.is_flipped(pair) else (a, b)


def _layout(adapter: Adapter, dtype: torch.dtype) -> Store:
    store, shapes = {}, adapter.table.megatron_shapes
    for pair in adapter.pairs.values():
        factors = _to_peft(adapter, pair, *(torch.empty(shapes[key], device="meta") for key in (pair.a, pair.b)))
        for name, factor in zip(_names(pair.name, adapter.pairs), factors, strict=True):
            store[name] = LazyTensor(tuple(factor.shape), dtype, name, [])
    return store


def in_pairs(adapter: Adapter, factors: Store) -> Store:
    """The order in which `write_adapter` takes them."""
    return {key: factors[key] for pair in adapter.pairs.values() for key in (pair.a, pair.b)}


def write_adapter(
    folder: Path, adapter: Adapter, factors: Iterable[torch.Tensor], dtype: torch.dtype, base: str | None
) -> None:
    writer, remaining = (
        SafetensorsWriter(folder, _layout(adapter, dtype), "adapter_model", is_single=True),
        iter(factors),
    )
    for pair in adapter.pairs.values():
        converted = _to_peft(adapter, pair, next(remaining), next(remaining))
        for name, factor in zip(_names(pair.name, adapter.pairs), converted, strict=True):
            writer.write(name, 0, factor.to(dtype).contiguous())
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": base, "bias": "none"}
    targets = {
        "target_modules": [pair.name for pair in adapter.pairs.values() if not pair.experts],
        "target_parameters": [pair.name for pair in adapter.pairs.values() if pair.experts] or None,
    }
    (folder / CONFIG).write_text(json.dumps(config | dataclasses.asdict(adapter.settings) | targets, indent=2))


def read_adapter(folder: Path, table: Table, dropout: float) -> tuple[Adapter, Store]:
    """Its targets are those that it has tensors for."""
    config, stored = read_json(folder / CONFIG), read_hf_files(folder, [WEIGHTS, "adapter_model.bin"])
    odd = [f"{key}={config[key]}" for key in _UNSUPPORTED if config.get(key)]
    odd += [
        f"{key}={config[key]}"
        for key, plain in (("peft_type", "LORA"), ("bias", "none"))
        if config.get(key, plain) != plain
    ]
    if str(start := config.get("init_lora_weights")).startswith(("pissa", "olora", "corda", "loftq", "lora_ga")):
        odd.append(f"init_lora_weights={start}")  # these change the base
    if odd:
        raise BridgeError(f"{folder / CONFIG} has {', '.join(odd)}, and only plain LoRA is supported. Merge it first.")
    given = {key.name: config[key.name] for key in dataclasses.fields(LoraSettings) if config.get(key.name) is not None}
    values: dict[str, Any] = {"r": 8, "lora_alpha": 8, **given, "lora_dropout": dropout}
    settings = LoraSettings(**values)

    known = candidates(table)
    try:
        for name in known:
            settings.rank_and_scale(name)
    except (TypeError, ValueError, ArithmeticError, AttributeError, re.error) as error:
        raise BridgeError(f"{folder / CONFIG} has a bad r, lora_alpha or pattern of them ({error}).") from None
    names = [name for name in known if _names(name, ())[0] in stored or _names(name, known)[0] in stored]
    for down in [name for name in names if name.endswith(".experts.down_proj")]:
        # With one parameter adapted, only the shapes tell which.
        if _names(gate_up := down.replace("down_proj", "gate_up_proj"), known)[0] not in stored:
            layout = _layout(Adapter(table, [down], settings), torch.float32)
            fits = all(name in stored and stored[name].shape == tensor.shape for name, tensor in layout.items())
            names.remove(gate_up if fits else down)
    adapter = Adapter(table, names, settings)
    expected = Table([Rule(name, [Part(name, t.shape)]) for name, t in _layout(adapter, torch.float32).items()])
    expected.to_megatron(stored, folder)
    factors: dict[str, LazyTensor] = {}
    for pair in adapter.pairs.values():
        loaded = _from_peft(adapter, pair, *(stored[name].load() for name in _names(pair.name, adapter.pairs)))
        factors |= {key: LazyTensor.of(factor, key) for key, factor in zip((pair.a, pair.b), loaded, strict=True)}
    return adapter, factors
