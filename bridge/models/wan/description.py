"""Wan's layers and weight table."""

import math
from dataclasses import dataclass

import torch

from bridge.models.decoder import Decoder, Requirement
from bridge.models.hf_config import HfConfig
from bridge.models.tables import Scope
from bridge.weights.table import Table

GATE = "self_attention.linear_gate"


@dataclass(frozen=True)
class Wan(Decoder):
    """Layers that the timestep modulates, with self-attention over the video, attention to the text and a GELU MLP."""

    makes_video = True

    def shared_requirements(self) -> list[Requirement]:
        hf = self.hf
        fixed: dict[str, object] = {"image_dim": None, "added_kv_proj_dim": None, "qk_norm": "rms_norm_across_heads"}
        fixed |= {"cross_attn_norm": True, "out_channels": hf["in_channels"]}
        values = hf.values | {"out_channels": hf["out_channels"] or hf["in_channels"]}
        return [Requirement(name, values.get(name), [value]) for name, value in fixed.items()]


def wan_table(wan: Decoder, has_gates: bool = False) -> Table:
    hf, root, width = wan.hf, Scope(), wan.hf["hidden_size"]

    def in_fp32(scope: Scope, key: str, name: str, shape: tuple[int, ...]) -> None:
        scope.tensor(f"{key}.weight", f"{name}.weight", shape, dtype=torch.float32)
        scope.tensor(f"{key}.bias", f"{name}.bias", shape[:1], dtype=torch.float32)

    root.tensor("patch_embedding.weight", "patch_embedding.weight", (width, hf["in_channels"], *hf["patch_size"]))
    root.tensor("patch_embedding.bias", "patch_embedding.bias", (width,))
    conditions = root.inside("conditions.", "condition_embedder.")
    in_fp32(conditions, "time_in", "time_embedder.linear_1", (width, hf["freq_dim"]))
    in_fp32(conditions, "time_out", "time_embedder.linear_2", (width, width))
    conditions.linear("time_proj", {"time_proj": 6 * width}, width, bias=True)
    conditions.linear("text_in", {"text_embedder.linear_1": width}, hf["text_dim"], bias=True)
    conditions.linear("text_out", {"text_embedder.linear_2": width}, width, bias=True)
    for number in range(wan.layers):
        layer = root.inside("decoder.layers.", f"blocks.{number}.", (number, wan.layers))
        layer.tensor("modulation.weight", "scale_shift_table", (1, 6, width), dtype=torch.float32)
        in_fp32(layer, "cross_norm", "norm2", (width,))
        if has_gates:
            layer.linear(GATE, {"to_gate_compress": width}, width, bias=True)
        for key, name, linears in (("self_attention.", "attn1.", ["qkv"]), ("cross_attention.", "attn2.", ["q", "kv"])):
            attention = layer.inside(key, name, adaptable=True)
            for letters in linears:
                rows = {f"to_{letter}": width for letter in letters}
                groups = wan.heads if len(rows) > 1 else 1
                attention.linear(f"linear_{letters}", rows, width, bias=True, groups=groups)
            attention.linear("linear_proj", {"to_out.0": width}, width, bias=True)
            attention.norm("q_norm", "norm_q", width)
            attention.norm("k_norm", "norm_k", width)
        mlp = layer.inside("mlp.", "ffn.net.", adaptable=True)
        mlp.linear("linear_fc1", {"0.proj": wan.mlp_size}, width, bias=True)
        mlp.linear("linear_fc2", {"2": width}, wan.mlp_size, bias=True)
    root.tensor("head.modulation.weight", "scale_shift_table", (1, 2, width), dtype=torch.float32)
    root.linear("head.linear", {"proj_out": hf["in_channels"] * math.prod(hf["patch_size"])}, width, bias=True)
    return Table(root.rules, root.stateful, derived=r".*\.norm_added_q\.weight")


def gated_wan_table(wan: Decoder) -> Table:
    """With the gates of Video Sparse Attention, under FastVideo's names."""
    return wan_table(wan, has_gates=True)


def describe_wan(hf: HfConfig) -> Decoder:
    return Wan(hf)
