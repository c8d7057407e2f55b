"""The useful work of a pass, from the weight table. Nothing that is recomputed, masked or frozen counts."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from bridge.layers.sparse_attention import attended_pairs
from bridge.layers.video_row import Grid
from bridge.models.decoder import Decoder
from bridge.models.vision import Frame

if TYPE_CHECKING:  # planning does without Megatron-Core
    from bridge.models.provider import Provider


def visual_part(key: str) -> str | None:
    """The `tower` or the `projection`, if a weight is in either."""
    if not key.startswith("vision_model."):
        return None
    return "projection" if "merger" in key else "tower"


def attention_products(decoder: Decoder, lengths: np.ndarray) -> np.ndarray:
    """Each layer's multiplications in causal attention over these documents."""
    tokens = lengths[:, None].astype(float)
    reach = np.minimum(tokens, [window or np.inf for window in decoder.windows or [None] * decoder.layers])
    pairs = reach * (tokens - reach / 2)
    if decoder.windows_are_blocks:
        pairs = (tokens // reach * reach**2 + (tokens % reach) ** 2) / 2
    value_size = decoder.hf["v_head_dim"] if decoder.is_latent else decoder.head_size
    return pairs.sum(0) * decoder.heads * (decoder.head_size + value_size)


class FlopCounter:
    def __init__(self, provider: "Provider") -> None:
        self.provider, self.decoder = provider, provider.source.decoder
        self.weights: Counter[str] = Counter()  # that one token, patch or visual token meets
        for key, shape in provider.source.table.megatron_shapes.items():
            if "norm" in key or "pos" in key or not key.endswith("weight") or key.startswith("hf_only"):
                continue
            if part := visual_part(key):
                self.weights[part] += math.prod(shape)
            elif "decoder.layers" in key:
                experts = self.decoder.experts if ".experts." in key else None
                used, held = (self.decoder.hf["num_experts_per_tok"], experts.count) if experts else (1, 1)
                self.weights["layers"] += math.prod(shape) * used // held

    def count(self, lengths: np.ndarray, supervised: int, frames: Sequence[Frame]) -> tuple[float, float]:
        """Of the forward pass and of the backward pass."""
        decoder, hf, provider = self.decoder, self.decoder.hf, self.provider
        attention = attention_products(decoder, lengths).sum()
        products = self.weights["layers"] * float(lengths.sum()) + supervised * hf["vocab_size"] * hf["hidden_size"]
        frozen = (provider.freeze_language_model, provider.freeze_vision_model, provider.freeze_vision_projection)
        trains_decoder, trains_tower, trains_projection = (not (part or provider.is_adapted) for part in frozen)
        forward, backward = products + attention, products * (1 + trains_decoder) + 2 * attention
        if vision := decoder.vision:
            tower = sum(
                self.weights["tower"] * vision.patches(f) + 2 * vision.width * vision.attended_pairs(f) for f in frames
            )
            projection = self.weights["projection"] * sum(map(vision.tokens, frames))
            forward += tower + projection
            backward += 2 * tower * trains_tower + projection * (
                trains_projection + (trains_tower or trains_projection)
            )
        return 2 * forward, 2 * backward


class VideoFlopCounter:
    def __init__(self, provider: "Provider") -> None:
        self.provider = provider
        self.weights: Counter[str] = Counter()  # that one token of the video, or of its caption, meets
        for key, shape in provider.source.table.megatron_shapes.items():
            if key.endswith("weight") and not any(part in key for part in ("norm", "time", "modulation")):
                self.weights["caption" if "text" in key or "linear_kv" in key else "video"] += math.prod(shape)

    def count(self, grids: Sequence[Grid], captions: Sequence[int], sparsity: float | None) -> tuple[float, float]:
        """Of the forward pass and of the backward pass."""
        hf, sizes = self.provider.source.config, np.prod(grids, axis=1, dtype=float)
        pairs = sum(attended_pairs(grid, sparsity or 0) for grid in grids) + float(sizes @ captions)
        attention = 2 * pairs * hf["hidden_size"] * hf["num_hidden_layers"]
        products = self.weights["video"] * float(sizes.sum()) + self.weights["caption"] * sum(captions)
        return 2 * (products + attention), 2 * (products * (1 if self.provider.is_adapted else 2) + 2 * attention)
