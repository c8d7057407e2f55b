"""Multi-head latent attention (MLA), with the checkpoint keys of Megatron-Core's own."""

from typing import Any, NamedTuple

import torch
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from megatron.core.transformer.module import MegatronModule

from bridge.layers.attention import AttentionKind, CoreAttention
from bridge.layers.backend import RMSNorm
from bridge.layers.linear import ColumnLinear, ReplicatedLinear, RowLinear

_LATENT_EPS = 1e-6  # `transformers` does not take this one from the config


class LatentSizes(NamedTuple):
    query_rank: int | None
    kv_rank: int
    still: int  # the channels of a query or key that are not rotated
    rotated: int
    value: int


class LatentAttention(MegatronModule):
    """The projections down are whole on each TP rank, and see its own tokens, as models with experts always use SP."""

    def __init__(
        self, config: Any, layer_number: int, pg_collection: Any, *, sizes: LatentSizes, kind: AttentionKind, **_: Any
    ) -> None:
        super().__init__(config)
        self.sizes, self.tp_group = sizes, pg_collection.tp
        hidden, heads = config.hidden_size, config.num_attention_heads
        common = {"config": config, "init_method": None, "bias": False, "tp_group": self.tp_group}
        if sizes.query_rank:
            self.linear_q_down_proj = ReplicatedLinear(config, sizes.query_rank, hidden)
            self.q_layernorm = RMSNorm(config=config, hidden_size=sizes.query_rank, eps=_LATENT_EPS)
            self.linear_q_up_proj = ColumnLinear(sizes.query_rank, heads * (sizes.still + sizes.rotated), **common)
        else:
            self.linear_q_proj = ColumnLinear(hidden, heads * (sizes.still + sizes.rotated), **common)
        self.linear_kv_down_proj = ReplicatedLinear(config, sizes.kv_rank + sizes.rotated, hidden)
        self.kv_layernorm = RMSNorm(config=config, hidden_size=sizes.kv_rank, eps=_LATENT_EPS)
        self.linear_kv_up_proj = ColumnLinear(sizes.kv_rank, heads * (sizes.still + sizes.value), **common)
        self.core_attention = CoreAttention(config, layer_number, pg_collection, kind=kind)
        self.linear_proj = RowLinear(heads * sizes.value, hidden, input_is_parallel=True, skip_bias_add=False, **common)

    def forward(
        self, hidden: torch.Tensor, attention_mask: Any = None, packed_seq_params: Any = None, **_: Any
    ) -> tuple[torch.Tensor, None]:
        sizes = self.sizes
        if sizes.query_rank:
            query, _ = self.linear_q_up_proj(self.q_layernorm(self.linear_q_down_proj(hidden)))
        else:
            query, _ = self.linear_q_proj(hidden)
        latent, shared_key = self.linear_kv_down_proj(hidden).split([sizes.kv_rank, sizes.rotated], dim=-1)
        heads = self.linear_kv_up_proj(self.kv_layernorm(latent))[0].unflatten(-1, (-1, sizes.still + sizes.value))
        key, value = heads.split([sizes.still, sizes.value], dim=-1)
        shared_key = gather_from_sequence_parallel_region(shared_key.contiguous(), group=self.tp_group)
        key = torch.cat([key, shared_key[:, :, None].expand(*key.shape[:3], -1)], dim=-1)
        inputs = [query.view_as(key), key, value]
        if packed_seq_params is not None:
            inputs = [tensor.squeeze(1) for tensor in inputs]
        output = self.core_attention(*inputs, attention_mask, packed_seq_params)
        return self.linear_proj(output.reshape(*key.shape[:2], -1))
