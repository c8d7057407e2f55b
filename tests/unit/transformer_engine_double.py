"""A stand-in on plain torch for the Transformer Engine modules that Megatron-Core wraps.

It holds the parameter names and the rules for packed rows of version 2.22, and shows nothing about the real kernels.
"""

import importlib
import sys
from itertools import pairwise
from unittest.mock import MagicMock

import torch
from megatron.core import tensor_parallel as parallel
from megatron.core import utils
from torch.nn import functional


class _Stateful(torch.nn.Module):
    def get_extra_state(self):
        return torch.empty(0, dtype=torch.uint8)


def _parameter(dtype, *shape, **attributes):
    parameter = torch.nn.Parameter(torch.full(shape, torch.nan, dtype=dtype))
    vars(parameter).update(attributes)
    return parameter


class RMSNorm(_Stateful):
    def __init__(self, normalized_shape, eps, sequence_parallel, params_dtype, **_):
        super().__init__()
        self.eps, self.weight = eps, _parameter(params_dtype, normalized_shape, sequence_parallel=sequence_parallel)

    def forward(self, inputs):
        return functional.rms_norm(inputs, self.weight.shape, self.weight, self.eps)


class Linear(_Stateful):
    def __init__(self, in_features, out_features, *, parallel_mode, tp_size, bias, params_dtype, **rest):
        super().__init__()
        assert not rest["return_bias"]
        self.is_row, self.splits_tokens = parallel_mode == "row", rest["sequence_parallel"]
        shape = (out_features, in_features // tp_size) if self.is_row else (out_features // tp_size, in_features)
        self.weight = _parameter(params_dtype, *shape, tensor_model_parallel=True)
        split = {"sequence_parallel": self.splits_tokens} if self.is_row else {"tensor_model_parallel": True}
        self.bias = _parameter(params_dtype, shape[0], **split) if bias else None

    def forward(self, inputs, is_first_microbatch):
        assert is_first_microbatch is None
        assert self.fuse_wgrad_accumulation == hasattr(self.weight, "main_grad")
        spread, total = parallel.copy_to_tensor_model_parallel_region, parallel.reduce_from_tensor_model_parallel_region
        if self.splits_tokens:
            spread = parallel.gather_from_sequence_parallel_region
            total = parallel.reduce_scatter_to_sequence_parallel_region
        output = total(inputs @ self.weight.T) if self.is_row else spread(inputs) @ self.weight.T
        return output if self.bias is None else output + self.bias


class LayerNormLinear(Linear):
    def __init__(self, in_features, *, eps, normalization, **rest):
        super().__init__(in_features, **rest)
        assert normalization == "RMSNorm"
        self.eps = eps
        self.layer_norm_weight = _parameter(rest["params_dtype"], in_features, sequence_parallel=self.splits_tokens)

    def forward(self, inputs, is_first_microbatch):
        normed = functional.rms_norm(inputs, inputs.shape[-1:], self.layer_norm_weight, self.eps)
        return super().forward(normed, is_first_microbatch)


class SwiGLU(torch.nn.Module):
    def forward(self, inputs):
        gate, up = inputs.chunk(2, dim=-1)
        return functional.silu(gate) * up


def _places(bounds, rank, size):
    """In the whole row, of a CP rank's tokens."""
    if size == 1:
        return torch.arange(bounds[-1])
    documents = [torch.arange(start, stop).view(2 * size, -1) for start, stop in pairwise(bounds)]
    return torch.cat([chunks[[rank, -1 - rank]].flatten() for chunks in documents])


class DotProductAttention(_Stateful):
    def __init__(self, *, num_gqa_groups, tp_size, window_size=None, cp_group=None, cp_comm_type="p2p", **rest):
        super().__init__()
        self.kv_heads, self.window, self.scale = num_gqa_groups // tp_size, window_size, rest["softmax_scale"]
        self.cp_group, self.cp_comm_type = cp_group, cp_comm_type

    def set_context_parallel_group(self):
        raise NotImplementedError  # Megatron-Core only reads its signature

    def forward(self, query, key, value, attention_mask, *, attn_mask_type, qkv_format, pad_between_seqs, **packed):
        rank, size = (self.cp_group.rank(), self.cp_group.size()) if self.cp_group else (0, 1)
        bounds = packed["cu_seqlens_q"]
        assert (attention_mask, attn_mask_type, qkv_format, bounds.dtype) == (
            None,
            "padding_causal",
            "thd",
            torch.int32,
        )
        # Other tensors, even equal ones, count as gaps between documents, which rule out FlashAttention 2.
        assert not pad_between_seqs
        assert all(packed[f"cu_seqlens_{name}"] is bounds for name in ("kv", "q_padded", "kv_padded"))
        assert packed["max_seqlen_q"] == packed["max_seqlen_kv"] == bounds.diff().max()
        assert bounds[-1] == len(query) * size
        assert key.shape[1] == self.kv_heads
        assert (key.stride(), key.storage_offset(), value.storage_offset()) == (value.stride(), 0, 0)
        places = [_places(bounds.tolist(), other, size) for other in range(size)]
        if size > 1:
            assert self.cp_comm_type == "a2a" or not self.window
            assert self.cp_comm_type == "p2p" or self.kv_heads % size == 0
            key, value = (parallel.gather_from_sequence_parallel_region(x, group=self.cp_group) for x in (key, value))
        mine, everyones = places[rank][:, None], torch.cat(places)
        sees = (everyones <= mine) & (everyones >= bounds[torch.bucketize(mine, bounds, right=True) - 1])
        if self.window:
            sees &= everyones >= mine - self.window[0]
        heads_first = (tensor.transpose(0, 1) for tensor in (query, key, value))
        output = functional.scaled_dot_product_attention(*heads_first, sees, scale=self.scale, enable_gqa=True)
        return output.transpose(0, 1).flatten(1)


def install():
    """Put Megatron-Core's own wrappers and specs on top of the double, for the rest of this process's life."""
    package = MagicMock(__version__="2.22.0")
    for module in (Linear, LayerNormLinear, RMSNorm, DotProductAttention):
        setattr(package.pytorch, module.__name__, module)
    package.pytorch.ops.SwiGLU = SwiGLU
    package.pytorch.fp8.FP8GlobalStateManager.quantization_state.autocast_depth = 0
    sys.modules["transformer_engine"] = package
    for name in ("fp8", "router"):
        sys.modules[f"transformer_engine.pytorch.{name}"] = getattr(package.pytorch, name)
    utils._te_version = None
    for name in ("transformer_engine", "transformer_engine_spec_provider"):
        importlib.reload(importlib.import_module(f"megatron.core.extensions.{name}"))
