"""From a Hugging Face config and a layout to Megatron-Core's `GPTModel`."""

import dataclasses
import functools
import logging
import pkgutil
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.attention import SelfAttention, SelfAttentionSubmodules
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build
from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from bridge.layers.backend import TorchBackend
from bridge.layers.rotary import Rotary
from bridge.models import layout
from bridge.models.config import ModelConfig
from bridge.models.pretrained import Pretrained
from bridge.runtime import cpu, world
from bridge.runtime.device import current_device
from bridge.weights.initial import initial_weights
from bridge.weights.lazy import Store
from bridge.weights.live import load_shards, model_shards

# Its notices are about the choices made here, which users cannot act on.
logging.getLogger("megatron").setLevel(logging.ERROR)

# Checkpoints name these norms as Transformer Engine does, which fuses them into the next linear.
_FUSED_NORM_KEYS = {
    "input_layernorm.": "self_attention.linear_qkv.layer_norm_",
    "pre_mlp_layernorm.": "mlp.linear_fc1.layer_norm_",
}


def create_provider(source: Pretrained, config: ModelConfig, **settings: Any) -> "Provider":
    values = {entry.name: getattr(config, entry.name) for entry in dataclasses.fields(ModelConfig)}
    return pkgutil.resolve_name(source.family.provider)(**values, source=source, **settings)


@dataclass(slots=True, kw_only=True)
class Provider(ModelConfig):
    """The `model` section, with the means to build it. A family with other layers overrides the hooks."""

    source: Pretrained = field(repr=False)
    params_dtype: torch.dtype = torch.bfloat16
    seed: int = 1234
    timeout_minutes: float = world.DEFAULT_TIMEOUT_MINUTES

    def finalize(self) -> None:
        """Check the settings against the model."""
        if (config := self.source.config.edited(self.hf_config)).values != self.source.config.values:
            self.source = dataclasses.replace(self.source, config=config)
        layout.check_settings(self)
        layout.check_model(self, self.source.decoder)

    def initialize_model_parallel(self, seed: int | None = None) -> None:
        """Join the world and arrange it in this layout. What the caller has already set up is kept."""
        self.finalize()
        self.seed = self.seed if seed is None else seed
        world.join(self.timeout_minutes)
        layout.check_world(self, dist.get_world_size())
        world.arrange(
            self.tensor_model_parallel_size,
            self.pipeline_model_parallel_size,
            self.chunks_per_rank if self.chunks_per_rank > 1 else None,
            self.context_parallel_size,
            self.timeout_minutes,
        )
        if not tensor_parallel.get_cuda_rng_tracker().is_initialized():
            with torch.random.fork_rng([current_device()] if torch.cuda.is_available() else []):
                tensor_parallel.model_parallel_cuda_manual_seed(self.seed)

    def provide_distributed_model(
        self,
        ddp_config: DistributedDataParallelConfig | None = None,
        wrap_with_ddp: bool = True,
        weights: Store | None = None,
    ) -> list[Any]:
        """This rank's pipeline chunks, with their weights."""
        self.initialize_model_parallel()
        weights = weights or world.first_rank_first(self.starting_weights)
        with cpu.constructing(), warnings.catch_warnings(action="ignore"):
            config = self.transformer_config()
            stages = range(self.chunks_per_rank) if self.chunks_per_rank > 1 else [None]
            chunks = [self.provide(config, stage) for stage in stages]
        load_weights(chunks, self.source, weights)
        if not wrap_with_ddp:
            return chunks
        ddp_config = ddp_config or DistributedDataParallelConfig(grad_reduce_in_fp32=True)
        return [DistributedDataParallel(config, ddp_config, chunk, index > 0) for index, chunk in enumerate(chunks)]

    def starting_weights(self) -> Store:
        if self.load_weights:
            return self.source.weights()
        table = self.source.table
        return table.to_megatron(
            initial_weights(table.hf_shapes, self.seed, self.source.config["initializer_range"]), ""
        )

    def transformer_config(self) -> TransformerConfig:
        decoder, hf = self.source.decoder, self.source.config
        stages = [["decoder"] * size for size in layout.stage_sizes(self, decoder.layers)]
        stages[0].insert(0, "embedding")
        stages[-1].append("loss")
        recomputes_layers, interleaves = self.recompute_granularity == "full", self.chunks_per_rank > 1
        return TransformerConfig(
            num_layers=decoder.layers,
            hidden_size=hf["hidden_size"],
            ffn_hidden_size=hf["intermediate_size"],
            num_attention_heads=decoder.heads,
            num_query_groups=decoder.kv_heads,
            kv_channels=decoder.head_size,
            normalization="RMSNorm",
            layernorm_epsilon=hf["rms_norm_eps"],
            qk_layernorm=decoder.qk_norm,
            gated_linear_unit=True,
            activation_func=torch.nn.functional.silu,
            use_te_activation_func=True,  # which means the spec's
            add_bias_linear=False,
            hidden_dropout=0.0,
            attention_dropout=0.0,
            transformer_impl="local",
            perform_initialization=False,
            params_dtype=self.params_dtype,
            pipeline_dtype=self.params_dtype,
            bf16=self.params_dtype == torch.bfloat16,
            calculate_per_token_loss=True,
            tensor_model_parallel_size=self.tensor_model_parallel_size,
            sequence_parallel=self.uses_sequence_parallel,
            context_parallel_size=self.context_parallel_size,
            pipeline_model_parallel_size=self.pipeline_model_parallel_size,
            virtual_pipeline_model_parallel_size=self.chunks_per_rank if interleaves else None,
            pipeline_model_parallel_layout=stages if len(stages) > 1 else None,
            variable_seq_lengths=True,
            moe_token_dispatcher_type="alltoall",  # the kind that allows variable lengths
            overlap_p2p_comm=interleaves,
            batch_p2p_comm=not interleaves,
            deallocate_pipeline_outputs=True,
            recompute_granularity=self.recompute_granularity,
            recompute_method=(self.recompute_method or "uniform") if recomputes_layers else None,
            recompute_num_layers=(self.recompute_num_layers or 1) if recomputes_layers else None,
            # Fused attention keeps no scores, so the MLP's activations are the large ones.
            recompute_modules=["mlp"],
        )

    def rotary(self) -> Rotary:
        hf, size = self.source.config.parsed, self.source.decoder.head_size
        if (kind := hf.rope_parameters["rope_type"]) == "default":
            frequencies, scale = 1 / hf.rope_parameters["rope_theta"] ** (torch.arange(0, size, 2) / size), 1.0
        else:
            frequencies, scale = ROPE_INIT_FUNCTIONS[kind](hf)
        return Rotary(frequencies.to(current_device()), scale)

    def layer_spec(self, backend: TorchBackend) -> ModuleSpec:
        decoder, norm = self.source.decoder, backend.layer_norm(rms_norm=True)
        column, row = backend.column_parallel_linear(), backend.row_parallel_linear()
        windows = decoder.windows or (None,) * decoder.layers
        attention = SelfAttentionSubmodules(
            linear_qkv=_with_bias(column, decoder.qkv_bias),
            core_attention=functools.partial(backend.core_attention(), rotary=self.rotary(), windows=windows),
            linear_proj=_with_bias(row, decoder.projection_bias),
            q_layernorm=norm if decoder.qk_norm else None,
            k_layernorm=norm if decoder.qk_norm else None,
        )
        mlp = MLPSubmodules(
            linear_fc1=_with_bias(column, decoder.mlp_bias),
            linear_fc2=_with_bias(row, decoder.mlp_bias),
            activation_func=backend.activation_func(),
        )
        layer = TransformerLayerSubmodules(
            input_layernorm=norm,
            self_attention=ModuleSpec(SelfAttention, {"attn_mask_type": AttnMaskType.causal}, attention),
            self_attn_bda=get_bias_dropout_add,
            pre_mlp_layernorm=norm,
            mlp=functools.partial(MLP.as_mlp_submodule, submodules=mlp),
            mlp_bda=get_bias_dropout_add,
            sharded_state_dict_keys_map=_FUSED_NORM_KEYS,
        )
        return ModuleSpec(TransformerLayer, submodules=layer)

    def provide(self, config: TransformerConfig, vp_stage: int | None) -> GPTModel:
        """One pipeline chunk, with weights not yet set."""
        hf, backend = self.source.config, TorchBackend()
        layers = [self.layer_spec(backend)] * get_num_layers_to_build(config, vp_stage)
        model = GPTModel(
            config,
            TransformerBlockSubmodules(layers, backend.layer_norm(rms_norm=True)),
            vocab_size=hf["vocab_size"] + -hf["vocab_size"] % self.tensor_model_parallel_size,
            max_sequence_length=self.seq_length or hf["max_position_embeddings"],
            pre_process=parallel_state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=vp_stage),
            post_process=parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=vp_stage),
            share_embeddings_and_output_weights=hf["tie_word_embeddings"],
            position_embedding_type="none",  # the core attention rotates
            vp_stage=vp_stage,
        )
        model.pretrained = self.source
        for parameter in model.parameters():
            if getattr(parameter, "is_embedding_or_output_parameter", False):
                parameter.data.zero_()  # for the padding rows, which no weights fill
        if model.post_process:
            model.output_layer.unpadded_size = hf["vocab_size"]
        if model.pre_process and (pad := hf["pad_token_id"]) is not None:
            hook = functools.partial(_detach_padding, pad % hf["vocab_size"])
            model.embedding.register_forward_hook(hook, with_kwargs=True)
        return model


def load_weights(chunks: Sequence[Any], source: Pretrained, weights: Store) -> None:
    replicas = parallel_state.get_data_parallel_group(with_context_parallel=True)
    load_shards(model_shards(chunks, source.table), weights, replicas)


def _with_bias(linear: type, bias: bool) -> Any:
    """Megatron-Core has one switch for all biases, where models have one for each linear."""
    # A bias that is handed on, not added, becomes an output of a recomputed MLP, whose backward then never ends.
    return lambda *args, **kwargs: linear(*args, **kwargs | {"bias": bias, "skip_bias_add": False})


def _detach_padding(pad: int, embedding: Any, args: Any, kwargs: Any, output: torch.Tensor) -> torch.Tensor:
    """In `transformers`, the row of `pad_token_id` gets no gradient as an input."""
    is_pad = ((args[0] if args else kwargs["input_ids"]) == pad).T[..., None]
    if len(is_pad) != len(output):
        is_pad = is_pad.split(len(output))[embedding.tp_group.rank()]
    return torch.where(is_pad, output.detach(), output)
