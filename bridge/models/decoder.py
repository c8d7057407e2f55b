"""The description of a language model, which both its weight table and its provider follow."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from bridge.models.hf_config import HfConfig
from bridge.models.vision import Vision


class Requirement(NamedTuple):
    """A config value that changes what the model computes, and the values of it that are implemented."""

    name: str
    value: Any
    implemented: Sequence[Any]


@dataclass(frozen=True)
class Experts:
    count: int
    size: int  # of one expert's MLP
    layers: Sequence[int]  # those that have them in place of the dense MLP
    shared_size: int = 0
    has_bias: bool = False  # on the router's choice


@dataclass(frozen=True)
class Decoder:
    """Pre-norm layers with RMSNorm, rotary grouped-query attention and a SwiGLU MLP."""

    hf: HfConfig
    qkv_bias: bool = False
    projection_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    windows: tuple[int | None, ...] = ()  # for each layer, if any layer's attention is limited
    windows_are_blocks: bool = False  # fixed ones, and not sliding
    is_latent: bool = False  # MLA
    mlp_size_key: str = "intermediate_size"
    experts: Experts | None = None
    vision: Vision | None = None
    requirements: Sequence[Requirement] = ()
    makes_video: ClassVar[bool] = False

    @property
    def layers(self) -> int:
        return self.hf["num_hidden_layers"]

    @property
    def heads(self) -> int:
        return self.hf["num_attention_heads"]

    @property
    def kv_heads(self) -> int:
        return self.hf["num_key_value_heads"]

    @property
    def head_size(self) -> int:
        if self.is_latent:
            return self.hf["qk_nope_head_dim"] + self.hf["qk_rope_head_dim"]
        return self.hf["head_dim"] or self.hf["hidden_size"] // self.heads

    @property
    def mlp_size(self) -> int:
        return self.hf[self.mlp_size_key]

    def shared_requirements(self) -> list[Requirement]:
        """Those of all models of this kind, beside the family's own."""
        hf, rope = self.hf, self.hf.rope
        return [
            Requirement("hidden_act", hf["hidden_act"], ("silu", "swish")),
            Requirement("attention_dropout", hf["attention_dropout"] or 0, (0,)),
            Requirement("rope_parameters.rope_type", rope["rope_type"], ("default", "llama3", "linear", "yarn")),
            Requirement("partial_rotary_factor", rope.get("partial_rotary_factor") or 1, (1,)),
            Requirement("is_causal", hf["is_causal"] is not False, (True,)),
        ]

    def has_experts(self, layer: int) -> bool:
        return self.experts is not None and layer in self.experts.layers

    @property
    def is_stacked(self) -> bool:
        """Whether Megatron-Bridge keeps all layers under one key, or numbers them."""
        return not self.is_latent and len(set(map(self.has_experts, range(self.layers)))) == 1
