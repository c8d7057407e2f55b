"""The decoder that language models share: its description, and its weight table."""

from dataclasses import dataclass

from bridge.errors import BridgeError
from bridge.models.hf_config import HfConfig
from bridge.weights.table import Part, Rule, Table


@dataclass(frozen=True)
class Decoder:
    """Pre-norm layers with RMSNorm, rotary grouped-query attention and a SwiGLU MLP."""

    hf: HfConfig
    qkv_bias: bool = False
    projection_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    windows: tuple[int | None, ...] = ()  # for each layer, if any layer's attention slides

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
        return self.hf["head_dim"] or self.hf["hidden_size"] // self.heads


def decoder_table(decoder: Decoder) -> Table:
    """For Llama's tensor names, which most families keep."""
    hf = decoder.hf
    if decoder.heads % decoder.kv_heads:
        raise BridgeError(f"num_key_value_heads={decoder.kv_heads} must divide num_attention_heads={decoder.heads}.")
    hidden, vocabulary, inner = hf["hidden_size"], hf["vocab_size"], hf["intermediate_size"]
    queries, keys = decoder.heads * decoder.head_size, decoder.kv_heads * decoder.head_size
    qkv = {"self_attn.q_proj": queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys}
    # Megatron's module: the Hugging Face modules in it with their rows, its columns, its bias, and its groups.
    linears = {
        "self_attention.linear_qkv": (qkv, hidden, decoder.qkv_bias, decoder.kv_heads),
        "self_attention.linear_proj": ({"self_attn.o_proj": hidden}, queries, decoder.projection_bias, 1),
        "mlp.linear_fc1": ({"mlp.gate_proj": inner, "mlp.up_proj": inner}, hidden, decoder.mlp_bias, 1),
        "mlp.linear_fc2": ({"mlp.down_proj": hidden}, inner, decoder.mlp_bias, 1),
    }
    norms = {
        "self_attention.linear_qkv.layer_norm_weight": ("input_layernorm", hidden),
        "mlp.linear_fc1.layer_norm_weight": ("post_attention_layernorm", hidden),
    }
    for letter in "qk" * decoder.qk_norm:
        norms[f"self_attention.{letter}_layernorm.weight"] = (f"self_attn.{letter}_norm", decoder.head_size)
    modules = [*linears, *(key.removesuffix(".weight") for key in norms if key.endswith(".weight"))]

    embedding = Part("model.embed_tokens.weight", (vocabulary, hidden))
    rules = [Rule("embedding.word_embeddings.weight", [embedding], vocabulary=True)]
    for layer in range(decoder.layers):
        prefix, stack = f"model.layers.{layer}", [(layer, decoder.layers)]
        for key, (name, size) in norms.items():
            rules.append(Rule(f"decoder.layers.{key}", [Part(f"{prefix}.{name}.weight", (size,))], stack=stack))
        for module, (names, columns, bias, groups) in linears.items():
            for kind, tail in [("weight", (columns,)), *[("bias", ())] * bias]:
                parts = [Part(f"{prefix}.{name}.{kind}", (rows, *tail)) for name, rows in names.items()]
                rules.append(Rule(f"decoder.layers.{module}.{kind}", parts, groups, stack))
    rules.append(Rule("decoder.final_layernorm.weight", [Part("model.norm.weight", (hidden,))]))
    if not (tied := hf["tie_word_embeddings"]):
        rules.append(Rule("output_layer.weight", [Part("lm_head.weight", embedding.shape)], vocabulary=True))
    stateful = [(f"decoder.layers.{m}", [(i, decoder.layers)]) for i in range(decoder.layers) for m in modules]
    return Table(
        rules,
        stateful=[*stateful, ("decoder.final_layernorm", [])],
        duplicates={"lm_head.weight": embedding.name} if tied else {},
    )
