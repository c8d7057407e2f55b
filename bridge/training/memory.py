"""What each rank holds of a model on a layout, from its weight table, and what to say when that is too much."""

import contextlib
import functools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from bridge.errors import BridgeError
from bridge.models.decoder import Decoder
from bridge.models.layout import stage_sizes
from bridge.models.pretrained import Pretrained
from bridge.runtime.device import current_device, memory_bytes
from bridge.tasks.flops import visual_part
from bridge.training.config import Config
from bridge.weights.adapter import Adapter
from bridge.weights.lazy import Shape
from bridge.weights.table import CARRIED_PREFIX, Rule

GIB = 2**30
_LAYER = re.compile(r"decoder\.layers\.(?:(\d+)\.)?")


class Weight(NamedTuple):
    key: str  # within its layer, if it is in one of the decoder's
    shape: Shape
    split: int | None  # the axis that TP divides
    width: int  # of an element, in bytes
    trains: bool
    is_routed: bool = False
    copies: int = 1  # over experts, or over a tower's layers
    adapter_rank: int = 0
    adapter_pairs: int = 0

    @property
    def is_linear(self) -> bool:
        is_added = "pos_embed" in self.key or "modulation" in self.key
        return len(self.shape) > 1 and self.key.endswith("weight") and not is_added

    def with_factors(self) -> list["Weight"]:
        """LoRA's A follows its base's columns, and B its rows."""
        if not self.adapter_rank:
            return [self]
        (rows, columns), rank = self.shape, self.adapter_rank
        a = self._replace(shape=(self.adapter_pairs * rank, columns), split=self.split or None, trains=True)
        b = self._replace(shape=(rows, rank), split=0 if self.split == 0 else None, trains=True)
        return [self, a, b]


Weights = tuple[Weight, ...]


class Inventory:
    """A model's weights by layer, whatever the layout. `width` is that of its usual dtype, in bytes."""

    def __init__(self, config: Config, model: Pretrained, width: int, adapter: Adapter | None = None) -> None:
        self.decoder, self.width, table, settings = model.decoder, width, model.table, config.model
        if settings.vsa_sparsity is not None and not config.peft:  # its gates are in the family's last table
            table = model.family.other_tables[-1](model.decoder)
        is_frozen = {
            None: settings.freeze_language_model,
            "tower": settings.freeze_vision_model,
            "projection": settings.freeze_vision_projection,
        }

        def weight_of(rule: Rule, key: str, copies: int) -> Weight:
            is_buffer = key.endswith("expert_bias")
            trains = not (config.peft or is_frozen[visual_part(rule.key)] or is_buffer)
            shape = table.megatron_shapes[rule.key][len(rule.stack) :]
            size = rule.dtype.itemsize if rule.dtype else width
            ranks = _adapter_ranks(adapter, rule) if adapter and rule.adaptable else []
            return Weight(
                key, shape, rule.split, size, trains, bool(rule.experts), copies, max(ranks, default=0), len(ranks)
            )

        # What comes before the layers in the table is on the first pipeline stage, and the rest on the last.
        places: dict[int | str, list[Rule]] = defaultdict(list)
        for rule in (rule for rule in table.rules if not rule.key.startswith(CARRIED_PREFIX)):
            if not visual_part(rule.key) and (layer := _LAYER.search(rule.key)):
                places[int(layer[1] or rule.stack[0][0])].append(rule)
            else:
                places["last" if 0 in places else "first"].append(rule)

        def weights_at(place: int | str) -> Weights:
            copies, rules = Counter(rule.key for rule in places[place]), {rule.key: rule for rule in places[place]}
            short = {key: _LAYER.split(key)[-1] if isinstance(place, int) else key for key in rules}
            return tuple(weight_of(rule, short[key], copies[key]) for key, rule in rules.items())

        self.first, self.last = weights_at("first"), weights_at("last")
        self.tied = tuple(weight for weight in self.first if table.duplicates and "word_embeddings" in weight.key)
        layers = [weights_at(number) for number in range(self.decoder.layers)]
        self.kinds = list(dict.fromkeys(layers))
        self.kind_of_layer = np.array([self.kinds.index(layer) for layer in layers])


def _adapter_ranks(adapter: Adapter, rule: Rule) -> list[int]:
    names = {patch.name for patch in adapter.patches[rule.key][tuple(index for index, _ in rule.stack)]}
    return [adapter.pairs[name].rank for name in names if name in adapter.pairs]


@dataclass
class Placement:
    """A model on `ranks` ranks, in the layout of `config`."""

    config: Config
    inventory: Inventory
    ranks: int

    def __post_init__(self) -> None:
        model, ddp = self.config.model, self.config.ddp
        self.tp, self.cp = model.tensor_model_parallel_size, model.context_parallel_size
        self.pp, self.vpp = model.pipeline_model_parallel_size, model.chunks_per_rank
        self.ep, self.etp = model.expert_model_parallel_size, model.expert_tensor_size
        self.dp = self.ranks // model.ranks_per_replica
        self.is_fully_sharded = ddp.shards_parameters and self.dp * self.cp > 1

    @functools.cached_property
    def chunk_sizes(self) -> np.ndarray:
        """The layers in each, as [chunk, pipeline rank]."""
        return np.reshape(stage_sizes(self.config.model, self.inventory.decoder.layers), (self.vpp, self.pp))

    def by_layer(self, measure: Callable[[Weights], Any]) -> np.ndarray:
        return np.array([measure(kind) for kind in self.inventory.kinds], dtype=float)[self.inventory.kind_of_layer]

    def by_chunk(self, layers: np.ndarray, first: Any, last: Any) -> np.ndarray:
        """Adds up the layers' values as [chunk, pipeline rank, ...], with those of the model's two ends."""
        sums = np.add.reduceat(layers, self.chunk_sizes.cumsum() - self.chunk_sizes.ravel())
        sums[0] += first
        sums[-1] += last
        return sums.reshape(self.vpp, self.pp, *layers.shape[1:])

    def by_stage(self, measure: Callable[[Weights], Any]) -> np.ndarray:
        """Adds up a measure of the weights that each pipeline rank has."""
        inventory = self.inventory
        last = inventory.last + inventory.tied * (self.pp > 1)
        return self.by_chunk(self.by_layer(measure), measure(inventory.first), measure(last)).sum(0)

    def local_shape(self, weight: Weight) -> Sequence[int]:
        shape = list(weight.shape)
        if weight.split is not None:  # the vocabulary is padded
            shape[weight.split] = math.ceil(shape[weight.split] / (self.etp if weight.is_routed else self.tp))
        return shape

    def elements(self, weight: Weight) -> int:
        """After TP and EP have divided it."""
        return math.prod(self.local_shape(weight)) * weight.copies // (self.ep if weight.is_routed else 1)

    def replicas(self, is_routed: bool) -> int:
        return self.ranks // (self.ep * self.etp * self.pp) if is_routed else self.dp * self.cp

    def shards(self, is_routed: bool) -> int:
        """The number of ranks that share one copy of the optimizer's state."""
        ddp = self.config.ddp
        if self.is_fully_sharded:
            return self.replicas(is_routed) // ddp.num_distributed_optimizer_instances
        return self.replicas(is_routed) if ddp.use_distributed_optimizer else 1

    @functools.cached_property
    def state(self) -> np.ndarray:
        """For each pipeline rank, the bytes of its weights, its gradients and its optimizer state."""
        return self.by_stage(self._state_of)

    def _state_of(self, weights: Weights) -> tuple[float, float, float]:
        values = gradients = optimizer = 0.0
        moments = 12 if self.config.optimizer.ema_decay else 8
        for weight in (part for base in weights for part in base.with_factors()):
            held: float = self.elements(weight)
            shard = held / self.shards(weight.is_routed)
            if self.is_fully_sharded:  # where a weight that trains is its own fp32 master
                held, width = shard, 4 if weight.trains else weight.width
            else:
                width = weight.width
            values += held * width
            if weight.trains:
                gradients += held * 4
                optimizer += shard * (moments + 4 * (width < 4))
        return values, gradients, optimizer


def _plan_command(ranks: int) -> str:
    return f"`bridge plan` with the same recipe and model, and `--gpus {ranks} --gpu h100` or whichever you have,"


def refuse_oversized(config: Config, model: Pretrained, dtype: torch.dtype, ranks: int) -> None:
    stages = Placement(config, Inventory(config, model, dtype.itemsize), ranks).state
    is_gpu = current_device().type == "cuda"
    state = stages[stages.sum(1).argmax()] if is_gpu else stages.mean(0)  # CPU ranks draw on one memory
    if state.sum() > (available := memory_bytes()):
        weights, gradients, optimizer = state / GIB
        raise BridgeError(
            f"This job does not fit in memory. Before any activations, a rank needs {state.sum() / GIB:,.1f} GiB "
            f"(weights {weights:,.1f}, gradients {gradients:,.1f}, optimizer state {optimizer:,.1f}), and "
            f"{'its GPU has' if is_gpu else 'its share of this machine is'} {available / GIB:,.1f} GiB. "
            f"Use more GPUs or another layout{'' if config.peft else ', or the `lora` recipe'}: "
            f"{_plan_command(ranks)} lists the layouts that fit."
        )


def _remedies(config: Config, decoder: Decoder, ranks: int) -> list[str]:
    """The cheapest first."""
    model, ddp, size = config.model, config.ddp, config.train.micro_batch_size
    has_replicas = ranks > model.tensor_model_parallel_size * model.pipeline_model_parallel_size
    can_shard = has_replicas and model.pipeline_model_parallel_size == 1 and not decoder.experts
    recomputes_all = model.recompute_granularity == "full" and model.recompute_method != "block"
    remedies = {
        f"set train.micro_batch_size={size // 2}": size > 1,
        "set ddp.use_distributed_optimizer=true": has_replicas and not ddp.use_distributed_optimizer,
        "set model.sequence_parallel=true": model.tensor_model_parallel_size > 1 and not model.uses_sequence_parallel,
        "set model.recompute_granularity=selective, or full": model.recompute_granularity is None,
        "set model.recompute_granularity=full": model.recompute_granularity == "selective",
        "set model.recompute_method=uniform": model.recompute_method == "block",
        "set model.recompute_num_layers=1": recomputes_all and (model.recompute_num_layers or 1) > 1,
        "set ddp.data_parallel_sharding_strategy=optim_grads_params": can_shard and not ddp.shards_parameters,
        "set ddp.num_distributed_optimizer_instances=1": ddp.num_distributed_optimizer_instances > 1,
        "raise model.context_parallel_size, which divides the activations": ranks > model.ranks_per_replica,
        "raise model.tensor_model_parallel_size": ranks > model.ranks_per_replica,
        "use more GPUs": ranks == model.ranks_per_replica,
        "lower model.seq_length": True,
    }
    return [remedy for remedy, applies in remedies.items() if applies]


@contextlib.contextmanager
def explaining_exhaustion(config: Config, decoder: Decoder, ranks: int) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        # The CPU's allocator, cuBLAS and NCCL raise no class of their own.
        if not isinstance(error, torch.OutOfMemoryError | MemoryError) and not re.search(
            "can't allocate memory|out of memory|ALLOC_FAILED", str(error)
        ):
            raise
        raise BridgeError(
            f"Memory ran out. In this order, try to: {'; '.join(_remedies(config, decoder, ranks))}. "
            f"{_plan_command(ranks)} lists the layouts that fit.\n{error}".rstrip()
        ) from None
