"""Wan on a layout, with or without Video Sparse Attention."""

import functools
from typing import Any

import torch
from megatron.core.transformer import ModuleSpec
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build

from bridge.errors import BridgeError
from bridge.layers.rotary import Rotary
from bridge.models.pipeline import Pipeline
from bridge.models.provider import Provider, pipeline_ends
from bridge.models.wan.description import GATE
from bridge.models.wan.model import WanLayer, WanModel
from bridge.runtime.device import upload
from bridge.weights import initial
from bridge.weights.lazy import Store


class WanProvider(Provider):
    __slots__ = ()
    source: Pipeline

    def fitted(self, weights: Store) -> Store:
        """Gates start at zero. Under LoRA they would stay so, and are left out."""
        source = self.source
        if source.has_gates and self.vsa_sparsity is None:
            raise BridgeError(
                f"{source.path} has the gates of Video Sparse Attention, which dense attention would drop. Set "
                f"model.vsa_sparsity{f'={source.vsa_sparsity}, as it was trained' if source.vsa_sparsity else ''}."
            )
        if source.has_gates or self.vsa_sparsity is None or self.is_adapted:
            return weights
        source.use_gates(True)
        shapes = source.table.megatron_shapes
        return weights | {key: initial.constant(key, shapes[key], 0.0) for key in shapes if GATE in key}

    def random_weights(self) -> Store:
        self.source.use_gates(False)
        return self._drawn(self.source.config["hidden_size"] ** -0.5)

    def begin_step(self, iteration: int) -> None:
        sparsity, rate, interval = self.vsa_sparsity, self.vsa_decay_rate, self.vsa_decay_interval_steps
        if sparsity and rate and interval:
            sparsity = min(sparsity, round(rate * (iteration // interval), 12))
        self.source.vsa_sparsity = sparsity

    def step_metrics(self) -> dict[str, Any]:
        return {} if self.vsa_sparsity is None else {"vsa_sparsity": self.source.vsa_sparsity}

    def transformer_settings(self) -> dict[str, Any]:
        activation = functools.partial(torch.nn.functional.gelu, approximate="tanh")
        mlp = {"gated_linear_unit": False, "activation_func": activation, "use_te_activation_func": False}
        return super().transformer_settings() | mlp

    def rotary(self) -> Rotary:
        """Height and width have a third of a head each, rounded down, and time has the rest."""
        size = self.source.decoder.head_size
        channels = [size - 4 * (size // 6), 2 * (size // 6), 2 * (size // 6)]
        frequencies = torch.cat([10000 ** -(torch.arange(0, count, 2) / count) for count in channels])
        axes = torch.arange(3).repeat_interleave(torch.tensor(channels) // 2)
        return Rotary(upload(frequencies), adjacent=True, axes=upload(axes))

    def provide(self, config: Any, vp_stage: int | None) -> Any:
        self.source.vsa_sparsity = self.vsa_sparsity
        layer = ModuleSpec(WanLayer, {"rotary": self.rotary(), "has_gate": self.source.has_gates})
        layers = TransformerBlockSubmodules([layer] * get_num_layers_to_build(config, vp_stage))
        return WanModel(config, self.source.config, layers, vp_stage, **pipeline_ends(vp_stage))
