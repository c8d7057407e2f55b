"""Building the weight tables of decoders and vision towers."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from bridge.errors import BridgeError
from bridge.models.decoder import Decoder
from bridge.weights.lazy import Shape
from bridge.weights.table import Part, Rule, Table


def _split_axis(module: str) -> int | None:
    """A layer's modules show it by their names: whole, row-parallel, or else column-parallel or over all heads."""
    if "decoder.layers." not in module or module.startswith("vision_model."):
        return None
    if module.endswith(("layernorm", "_down_proj")):
        return None
    return 1 if module.endswith(("linear_proj", "linear_fc2")) else 0


@dataclass(frozen=True)
class Scope:
    """Adds rules under a prefix on each side. Nested scopes add to the same table."""

    key: str = ""
    name: str = ""
    stack: tuple[tuple[int, int], ...] = ()
    adaptable: bool = False
    rules: list[Rule] = field(default_factory=list)
    stateful: list[tuple[str, Sequence[tuple[int, int]]]] = field(default_factory=list)

    def inside(self, key: str, name: str, *stack: tuple[int, int], **changes: Any) -> "Scope":
        return dataclasses.replace(self, key=self.key + key, name=self.name + name, stack=self.stack + stack, **changes)

    def tensor(self, key: str, name: str, shape: Shape, **options: Any) -> None:
        self.rules.append(Rule(self.key + key, [Part(self.name + name, shape)], stack=self.stack, **options))

    def module(self, key: str, weight: Sequence[Part], bias: bool = False, groups: int = 1, **options: Any) -> None:
        """The parts name Hugging Face modules, and have the shapes of their weights."""
        self.stateful.append((self.key + key, self.stack))
        parts = [part._replace(name=self.name + part.name) for part in weight]
        weights = [part if part.leading else part._replace(name=f"{part.name}.weight") for part in parts]
        is_linear, split = self.adaptable and len(parts[0].shape) > 1, _split_axis(key := self.key + key)
        self.rules.append(
            Rule(f"{key}.weight", weights, groups, self.stack, adaptable=is_linear, split=split, **options)
        )
        if bias:
            biases = [part._replace(name=f"{part.name}.bias", shape=part.shape[:1]) for part in parts]
            self.rules.append(Rule(f"{key}.bias", biases, groups, self.stack, split=0 if split == 0 else None))

    def linear(self, key: str, rows: Mapping[str, int], columns: int, bias: bool = False, groups: int = 1) -> None:
        self.module(key, [Part(name, (count, columns)) for name, count in rows.items()], bias, groups)

    def norm(self, key: str, name: str, size: int, bias: bool = False) -> None:
        """Checkpoints keep a norm that feeds a linear as Transformer Engine does, within that linear."""
        if "linear_" not in key:
            self.module(key, [Part(name, (size,))], bias)
            return
        for kind in ("weight", "bias")[: 1 + bias]:
            self.tensor(f"{key}.layer_norm_{kind}", f"{name}.{kind}", (size,))

    def swiglu(self, hidden: int, inner: int, bias: bool = False) -> None:
        self.linear("linear_fc1", {"gate_proj": inner, "up_proj": inner}, hidden, bias)
        self.linear("linear_fc2", {"down_proj": hidden}, inner, bias)


@dataclass(frozen=True)
class Names:
    """How a family's files name a decoder. The defaults are Llama's, and Qwen's for experts."""

    body: str = "model."
    head: str = "lm_head.weight"
    mlp: str = "mlp."
    router: str = "gate"
    shared_expert: str = "shared_experts."
    experts: str = "separate"  # or in one tensor of [expert, out, in] (`fused`), or of [expert, in, out] (`transposed`)
    body_in_memory: str | None = None  # where `transformers` renames it


def _attention(layer: Scope, decoder: Decoder) -> None:
    scope, hidden = layer.inside("self_attention.", "self_attn."), decoder.hf["hidden_size"]
    queries, keys = decoder.heads * decoder.head_size, decoder.kv_heads * decoder.head_size
    layer.norm("self_attention.linear_qkv", "input_layernorm", hidden)
    rows = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
    scope.linear("linear_qkv", rows, hidden, decoder.qkv_bias, groups=decoder.kv_heads)
    for letter in "qk" * decoder.qk_norm:
        scope.norm(f"{letter}_layernorm", f"{letter}_norm", decoder.head_size)
    scope.linear("linear_proj", {"o_proj": hidden}, queries, decoder.projection_bias)


def _latent_attention(layer: Scope, decoder: Decoder) -> None:
    scope, hf, heads = layer.inside("self_attention.", "self_attn."), decoder.hf, decoder.heads
    hidden, query_rank, kv_rank = hf["hidden_size"], hf["q_lora_rank"], hf["kv_lora_rank"]
    layer.norm("input_layernorm", "input_layernorm", hidden)
    if query_rank:
        scope.linear("linear_q_down_proj", {"q_a_proj": query_rank}, hidden)
        scope.norm("linear_q_up_proj", "q_a_layernorm", query_rank)
        scope.linear("linear_q_up_proj", {"q_b_proj": heads * decoder.head_size}, query_rank)
    else:
        scope.linear("linear_q_proj", {"q_proj": heads * decoder.head_size}, hidden)
    scope.linear("linear_kv_down_proj", {"kv_a_proj_with_mqa": kv_rank + hf["qk_rope_head_dim"]}, hidden)
    scope.norm("linear_kv_up_proj", "kv_a_layernorm", kv_rank)
    scope.linear("linear_kv_up_proj", {"kv_b_proj": heads * (hf["qk_nope_head_dim"] + hf["v_head_dim"])}, kv_rank)
    scope.linear("linear_proj", {"o_proj": hidden}, heads * hf["v_head_dim"])


def _experts(mlp: Scope, decoder: Decoder, names: Names) -> None:
    assert decoder.experts
    count, inner, hidden = decoder.experts.count, decoder.experts.size, decoder.hf["hidden_size"]
    mlp.tensor("router.weight", f"{names.router}.weight", (count, hidden))
    if decoder.experts.has_bias:
        mlp.tensor("router.expert_bias", f"{names.router}.e_score_correction_bias", (count,), dtype=torch.float32)
    in_memory = (names.body_in_memory or names.body) + mlp.name.removeprefix(names.body)
    for expert in range(count):
        scope = mlp.inside("experts.experts.", "experts.", (expert, count))
        for key, fused, rows, columns in (
            ("linear_fc1", "gate_up_proj", {"gate_proj": inner, "up_proj": inner}, hidden),
            ("linear_fc2", "down_proj", {"down_proj": hidden}, inner),
        ):
            if names.experts == "separate":
                parts = [Part(f"{expert}.{name}", (height, columns)) for name, height in rows.items()]
            else:
                flips = names.experts == "transposed"
                shape = (count, *(sum(rows.values()), columns)[:: -1 if flips else 1])
                parts = [Part(fused, shape, leading=(expert,), transposed=flips)]
            scope.module(key, parts, experts=f"{in_memory}experts.{fused}")
    if decoder.experts.shared_size:
        mlp.inside("shared_experts.", names.shared_expert).swiglu(hidden, decoder.experts.shared_size)


def decoder_table(decoder: Decoder, names: Names | None = None, root: Scope | None = None, **options: Any) -> Table:
    """`root` may already hold the rules of a vision tower."""
    hf, names, root = decoder.hf, names or Names(), root or Scope()
    if decoder.heads % decoder.kv_heads:
        raise BridgeError(f"num_key_value_heads={decoder.kv_heads} must divide num_attention_heads={decoder.heads}.")
    model = root.inside("language_model." if decoder.vision else "", "")
    body, hidden = model.inside("", names.body), hf["hidden_size"]
    words = (hf["vocab_size"], hidden)
    body.tensor("embedding.word_embeddings.weight", "embed_tokens.weight", words, vocabulary=True, split=0)
    for number in range(decoder.layers):
        place = ("", (number, decoder.layers)) if decoder.is_stacked else (f"{number}.",)
        layer = body.inside(f"decoder.layers.{place[0]}", f"layers.{number}.", *place[1:], adaptable=True)
        (_latent_attention if decoder.is_latent else _attention)(layer, decoder)
        if decoder.has_experts(number):
            layer.norm("pre_mlp_layernorm", "post_attention_layernorm", hidden)
            _experts(layer.inside("mlp.", names.mlp), decoder, names)
        else:
            layer.norm("mlp.linear_fc1", "post_attention_layernorm", hidden)
            layer.inside("mlp.", names.mlp).swiglu(hidden, decoder.mlp_size, decoder.mlp_bias)
    body.norm("decoder.final_layernorm", "norm", hidden)
    if not hf.is_tied:
        model.tensor("output_layer.weight", names.head, words, vocabulary=True, split=0)
    return Table(
        root.rules,
        root.stateful,
        duplicates={names.head: f"{names.body}embed_tokens.weight"} if hf.is_tied else {},
        renamed={names.body: names.body_in_memory} if names.body_in_memory else {},
        **options,
    )
