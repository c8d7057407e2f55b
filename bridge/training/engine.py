"""A built model with its optimizer and task, and the one call of Megatron-Core's schedule."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallelConfig, finalize_model_grads
from megatron.core.pipeline_parallel import get_forward_backward_func

from bridge.data.packing import Packer
from bridge.models.pretrained import Pretrained
from bridge.models.provider import Provider, create_provider
from bridge.runtime.device import current_device, has_fast_bf16
from bridge.tasks.next_token import NextToken
from bridge.tasks.task import Task, TokenLosses
from bridge.training.config import Config
from bridge.training.inputs import seq_length
from bridge.training.optimizer import Optimizer
from bridge.weights.lazy import Store
from bridge.weights.live import model_shards

MakeTask = Callable[[Provider], Task]


class MicroBatch(NamedTuple):
    members: list[int]  # places in the global batch
    batch: Any


class Outcome(NamedTuple):
    loss_sum: float
    tokens: int
    grad_norm: float | None = None

    @property
    def loss(self) -> float:
        return self.loss_sum / max(1, self.tokens)


def provider_for(config: Config, model: Pretrained) -> Provider:
    is_bf16 = config.mixed_precision == "bf16_mixed" if config.mixed_precision else has_fast_bf16()
    return create_provider(
        model,
        dataclasses.replace(
            config.model,
            hf_config={},  # `model` has them
            seq_length=seq_length(config, model),
            load_weights=config.model.load_weights or bool(config.checkpoint.pretrained_checkpoint),
        ),
        params_dtype=torch.bfloat16 if is_bf16 else torch.float32,
        seed=config.rng.seed,
        timeout_minutes=config.dist.distributed_timeout_minutes,
    )


class Engine:
    def __init__(self, config: Config, provider: Provider, weights: Store, make_task: MakeTask | None = None) -> None:
        self.provider, ddp = provider, config.ddp
        provider.initialize_model_parallel()
        has_replicas = parallel_state.get_data_parallel_world_size(with_context_parallel=True) > 1
        distributed, overlaps = ddp.use_distributed_optimizer and has_replicas, ddp.overlap_grad_reduce and has_replicas
        ddp_config = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True,
            use_distributed_optimizer=distributed,
            overlap_grad_reduce=overlaps,
            overlap_param_gather=distributed and overlaps and ddp.overlap_param_gather is not False,
        )
        self.chunks = provider.provide_distributed_model(ddp_config, weights=weights)
        self.shards = model_shards(self.chunks, provider.source.table)
        self.optimizer = Optimizer(self.chunks, self.shards, config.optimizer)
        self.optimizer.load_masters(weights)
        self.task: Task = (make_task or NextToken)(provider)

        schedule = self.chunks[0].config
        # With no token count it only sums. The optimizer divides.
        schedule.finalize_model_grads_func = lambda chunks, _, **groups: finalize_model_grads(chunks, None, **groups)
        no_sync = [chunk.no_sync for chunk in self.chunks]
        schedule.no_sync_func = no_sync if len(no_sync) > 1 else no_sync[0]

        size, packs = config.train.micro_batch_size, config.dataset.enable_in_batch_packing
        self.packer = Packer(
            ranks=parallel_state.get_data_parallel_world_size(),
            multiple=provider.pipeline_model_parallel_size if len(self.chunks) > 1 else 1,
            **({"max_tokens": size * (provider.seq_length or 1)} if packs else {"max_samples": size}),
        )

    def prepare(self, samples: Sequence[Any], task: Task | None = None) -> list[MicroBatch]:
        """This rank's micro-batches of a global batch. Runs on the host alone."""
        task = task or self.task
        deal = self.packer.deal([task.size(sample) for sample in samples])
        rows = deal[parallel_state.get_data_parallel_rank()]
        return [MicroBatch(row, task.collate([samples[place] for place in row])) for row in rows]

    def run(
        self, micro_batches: Sequence[MicroBatch], forward: Callable[[Any, MicroBatch], Any], training: bool
    ) -> list[Any]:
        """Pass micro-batches through the pipeline. The last stage gets back what `forward` returned there."""
        outputs = []

        def forward_step(batches: Iterator[MicroBatch], chunk: Any) -> tuple[Any, Any]:
            return forward(chunk, next(batches)), finish

        def finish(output: Any) -> tuple[torch.Tensor, Any, None]:
            if not isinstance(output, TokenLosses):
                outputs.append(output)
                return torch.zeros(()), 0, None
            outputs.append(output._replace(losses=output.losses.detach()))
            return output.sum_and_count()[0], 0, None

        for chunk in self.chunks:
            if chunk.training != training:
                chunk.train(training)
        with torch.set_grad_enabled(training):
            get_forward_backward_func()(
                forward_step_func=forward_step,
                data_iterator=[iter(micro_batches) for _ in self.chunks],
                model=self.chunks,
                num_microbatches=len(micro_batches),
                seq_length=self.provider.seq_length,
                micro_batch_size=1,
                forward_only=not training,
            )
        return outputs

    def forward(self, chunk: Any, micro_batch: MicroBatch) -> Any:
        return self.task.forward(chunk, micro_batch.batch)

    def begin_step(self, iteration: int) -> None:
        for chunk in self.chunks:
            chunk.zero_grad_buffer()
        self.optimizer.zero_grad()
        # Random state is a function of the seed and the step, so a checkpoint restores it on any layout.
        place = parallel_state.get_pipeline_model_parallel_rank(), parallel_state.get_data_parallel_rank(True)
        tensor_parallel.model_parallel_cuda_manual_seed(hash((self.provider.seed, iteration, *place)) % 2**31)

    def totals(self, outputs: Sequence[TokenLosses]) -> torch.Tensor:
        """The sum of the losses and their count, over all ranks."""
        totals = torch.zeros(2, dtype=torch.float64, device=current_device())
        if parallel_state.get_tensor_model_parallel_rank() == 0:
            for output in outputs:
                totals += torch.stack([value.double() for value in output.sum_and_count()])
        dist.all_reduce(totals)
        return totals

    def train_step(self, iteration: int, micro_batches: Sequence[MicroBatch], lr: float) -> Outcome:
        self.begin_step(iteration)
        totals = self.totals(self.run(micro_batches, self.forward, training=True))
        norm = self.optimizer.step(lr, *totals)
        loss_sum, tokens = totals.tolist()
        return Outcome(loss_sum, int(tokens), norm.item())

    def evaluate(self, micro_batches: Sequence[MicroBatch]) -> Outcome:
        loss_sum, tokens = self.totals(self.run(micro_batches, self.forward, training=False)).tolist()
        return Outcome(loss_sum, int(tokens))
