"""Next-token prediction on packed rows."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from megatron.core import parallel_state

from bridge.data.sample import IGNORED, Sample
from bridge.layers.loss import Head
from bridge.layers.row import Row
from bridge.models.provider import Provider
from bridge.runtime.device import upload
from bridge.tasks.task import TokenLosses

_FILLER = Sample(np.zeros(1, dtype=np.int64), np.full(1, IGNORED), (1,), "filler")


class Batch(NamedTuple):
    lengths: list[int]  # of the row's documents, with their padding
    sources: np.ndarray  # the index of each of this rank's tokens among those of the samples; -1 for padding
    inputs: torch.Tensor
    places: torch.Tensor  # this rank's tokens that have a target
    targets: torch.Tensor


class NextToken:
    def __init__(self, provider: Provider) -> None:
        self.source = provider.source
        self._cp = parallel_state.get_context_parallel_rank(), provider.context_parallel_size
        self._document_unit = 2 * provider.context_parallel_size if provider.context_parallel_size > 1 else 1
        sequence_ranks = provider.tensor_model_parallel_size if provider.uses_sequence_parallel else 1
        self._row_unit = math.lcm(self._document_unit, sequence_ranks * provider.context_parallel_size)

    def size(self, sample: Sample) -> int:
        return len(sample.inputs)

    def collate(self, samples: Sequence[Sample]) -> Batch:
        filled = samples or [_FILLER]
        real = np.concatenate([sample.lengths for sample in filled])
        lengths = real + -real % self._document_unit
        lengths[-1] += -lengths.sum() % self._row_unit
        row = Row(lengths.tolist(), *self._cp)
        index = np.full(lengths.sum(), -1)
        tokens = np.arange(real.sum() if samples else 0)
        index[tokens + np.repeat(row.starts - (real.cumsum() - real), real)[tokens]] = tokens
        index = index[row.held_by(row.cp_rank)]
        # Index -1 finds the filler's token and its ignored target.
        inputs = np.concatenate([sample.inputs for sample in [*samples, _FILLER]])[index]
        targets = np.concatenate([sample.targets for sample in [*samples, _FILLER]])[index]
        places = np.flatnonzero(targets != IGNORED)
        return Batch(lengths.tolist(), index, *map(torch.from_numpy, (inputs, places, targets[places])))

    def forward(self, chunk: Any, batch: Batch) -> torch.Tensor | TokenLosses:
        def losses(head: Head) -> TokenLosses:
            values = head.losses(upload(batch.places), upload(batch.targets))
            return TokenLosses(values, torch.ones_like(values, dtype=torch.bool))

        return self.run(chunk, batch, losses)

    def run[T](self, chunk: Any, batch: Batch, finish: Callable[[Head], T]) -> torch.Tensor | T:
        return chunk(
            input_ids=upload(batch.inputs)[None],
            position_ids=None,
            attention_mask=None,
            packed_seq_params=Row(batch.lengths, *self._cp).packed_seq_params(),
            output_processor=lambda **outputs: finish(Head(**outputs)),
        )

    @functools.cached_property
    def _weights_per_token(self) -> int:
        rules = [rule for rule in self.source.table.rules if not rule.vocabulary]
        return sum(math.prod(part.shape) for rule in rules for part in rule.parts if len(part.shape) > 1)

    def flops(self, samples: Sequence[Sample]) -> float:
        """Attention counts only the keys that a query sees, and the output layer only supervised tokens."""
        decoder, hf = self.source.decoder, self.source.config
        lengths = np.concatenate([sample.lengths for sample in samples])[:, None].astype(float)
        reach = np.minimum(lengths, [window or np.inf for window in decoder.windows or [None] * decoder.layers])
        pairs = (reach * (lengths - reach / 2)).sum()
        supervised = sum(int((sample.targets != IGNORED).sum()) for sample in samples)
        products = self._weights_per_token * lengths.sum() + supervised * hf["vocab_size"] * hf["hidden_size"]
        return 2 * products + 4 * pairs * decoder.heads * decoder.head_size
