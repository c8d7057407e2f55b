"""A vision tower in front of `GPTModel`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from megatron.core import tensor_parallel
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.transformer_layer import TransformerLayer

from bridge.layers.encoder import Tower
from bridge.models.provider import Provider
from bridge.models.vision import Frame


class VisualInputs(NamedTuple):
    """The frames that this rank encodes for its TP x CP group, and how their features reach their tokens."""

    pixels: torch.Tensor
    frames: Sequence[Frame]
    send_order: torch.Tensor
    send_counts: list[int]
    receive_counts: list[int]
    places: torch.Tensor  # in this rank's hidden states, of the features that arrive
    is_visual: torch.Tensor  # for each of those states


class DeepStackLayer(TransformerLayer):
    """Features for later layers ride in further channels of the hidden states.

    So they cross pipeline stages and are inputs to recomputation, with no path of their own.
    """

    def forward(self, hidden_states: torch.Tensor, /, *args: Any, **kwargs: Any) -> tuple[torch.Tensor, Any]:
        if hidden_states.shape[-1] == self.config.hidden_size:
            return super().forward(hidden_states, *args, **kwargs)
        hidden, added, *later = hidden_states.split(self.config.hidden_size, dim=-1)
        output, context = super().forward(hidden.contiguous(), *args, **kwargs)
        return torch.cat([output + added, *later], dim=-1), context


class VisionLanguageModel(MegatronModule):
    def __init__(self, language_model: Any, vision_model: Tower | None) -> None:
        super().__init__(language_model.config)
        self.vision_model, self.language_model = vision_model, language_model

    def __getattr__(self, name: str) -> Any:
        """Megatron-Core's schedules ask a chunk for what a `GPTModel` has."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("language_model"), name)

    def forward(
        self, input_ids: torch.Tensor, position_ids: Any, attention_mask: Any, visuals: Any = None, **rest: Any
    ) -> Any:
        if visuals is not None:
            features = self._features(visuals)
            text = self.language_model.embedding(input_ids=input_ids, position_ids=position_ids)
            text = torch.nn.functional.pad(text, (0, features.shape[-1] - text.shape[-1]))
            rest["decoder_input"] = torch.where(visuals.is_visual[:, None, None], features[:, None], text)
        return self.language_model(input_ids, position_ids, attention_mask, **rest)

    def _features(self, visuals: VisualInputs) -> torch.Tensor:
        """A rank with no frame encodes a blank one and sends none of it, so that it joins every collective."""
        assert self.vision_model is not None
        groups, config = self.language_model.pg_collection, self.config
        levels = self.vision_model(visuals.pixels, visuals.frames)[:, : config.hidden_size * (1 + config.num_layers)]
        mine = levels.index_select(0, visuals.send_order)
        arrived = tensor_parallel.all_to_all(groups.tp_cp, mine, visuals.receive_counts, visuals.send_counts)
        features = arrived.new_zeros((len(visuals.is_visual), arrived.shape[1])).index_copy(0, visuals.places, arrived)
        if config.sequence_parallel:
            return features
        return tensor_parallel.reduce_from_tensor_model_parallel_region(features, group=groups.tp)


class MultimodalProvider(Provider):
    __slots__ = ()
    layer_type = DeepStackLayer

    def tower(self, config: Any) -> Tower:
        raise NotImplementedError

    def provide(self, config: Any, vp_stage: int | None) -> Any:
        language_model = super().provide(config, vp_stage)
        if not self.source.decoder.vision:
            return language_model
        language_model.requires_grad_(not self.freeze_language_model)
        tower = self.tower(config) if language_model.pre_process else None
        for name, parameter in tower.named_parameters() if tower else []:
            is_projection = name.startswith(tower.projection)  # type: ignore[union-attr]
            parameter.requires_grad_(not (self.freeze_vision_projection if is_projection else self.freeze_vision_model))
            parameter.is_visual = True
        return VisionLanguageModel(language_model, tower)
