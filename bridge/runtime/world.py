"""The ranks of a job: joining them, arranging them, and agreeing among them."""

import atexit
import functools
import os
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from bridge.errors import BridgeError
from bridge.runtime.cpu import adapt_megatron
from bridge.runtime.megatron import import_quietly

# A rank that dies closes its sockets, so that waiting ends at once however long this is.
_PATIENCE = timedelta(days=30)
DEFAULT_TIMEOUT_MINUTES = 10.0
_own_arrangement: dist.ProcessGroup | None = None


def join(timeout_minutes: float = DEFAULT_TIMEOUT_MINUTES, store: dist.Store | None = None) -> None:
    """Join the ranks that the environment describes, or form a world of one. Keeps a world that exists."""
    if dist.is_initialized():
        return
    if torch.cuda.is_available():
        local_rank = int(os.environ.setdefault("LOCAL_RANK", "0"))  # torch reads it too
        if local_rank >= (gpus := torch.cuda.device_count()):
            raise BridgeError(
                f"This machine has {gpus} GPU(s), too few for its ranks. Start at most {gpus}, "
                'or set CUDA_VISIBLE_DEVICES="" to run them on CPU.'
            )
        torch.cuda.set_device(local_rank)
    try:
        dist.init_process_group(
            "nccl" if torch.cuda.is_available() else "gloo",
            store=store if "WORLD_SIZE" in os.environ else dist.HashStore(),
            rank=int(os.environ.get("RANK", 0)),
            world_size=int(os.environ.get("WORLD_SIZE", 1)),
            timeout=timedelta(minutes=timeout_minutes),
        )
    except dist.DistStoreError:
        raise BridgeError(
            f"Not all ranks joined within {timeout_minutes:g} minutes. The other nodes' logs should tell why."
        ) from None
    atexit.register(_leave)


def _leave() -> None:
    """NCCL complains otherwise. After a failure, other ranks may be stuck in a collective, so do not wait for them."""
    if dist.is_initialized() and torch.cuda.is_available():
        dist.distributed_c10d._abort_process_group()


def arrange(
    tensor: int, pipeline: int, virtual: int | None, context: int, expert: int, expert_tensor: int, timeout: float
) -> None:
    """Create Megatron-Core's process groups, in place of any that this made for another layout."""
    global _own_arrangement
    import_quietly()
    from megatron.core import parallel_state

    if not torch.cuda.is_available():
        adapt_megatron()
    if parallel_state.model_parallel_is_initialized():
        if (tensor, pipeline, virtual, context, expert, expert_tensor) == (
            parallel_state.get_tensor_model_parallel_world_size(),
            parallel_state.get_pipeline_model_parallel_world_size(),
            parallel_state.get_virtual_pipeline_model_parallel_world_size(),
            parallel_state.get_context_parallel_world_size(),
            parallel_state.get_expert_model_parallel_world_size(),
            parallel_state.get_expert_tensor_parallel_world_size(),
        ):
            return
        if parallel_state.get_model_parallel_group() is not _own_arrangement:
            raise BridgeError(
                "Megatron-Core's process groups are already set up, with other sizes than the provider's. Give the "
                "provider the same parallel sizes, or call parallel_state.destroy_model_parallel() first."
            )
        parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(
        tensor,
        pipeline,
        virtual,
        context_parallel_size=context,
        expert_model_parallel_size=expert,
        expert_tensor_parallel_size=expert_tensor,
        distributed_timeout_minutes=timeout,
        create_gloo_process_groups=False,
    )
    _own_arrangement = parallel_state.get_model_parallel_group()


@functools.cache
def _host_group(world: dist.ProcessGroup, purpose: str) -> dist.ProcessGroup:
    return dist.new_group(backend="gloo", timeout=_PATIENCE)  # type: ignore[return-value]


def host_group(purpose: str = "main") -> dist.ProcessGroup:
    """All ranks over Gloo, with no time limit. Each thread that talks needs its own, made on the main one."""
    return _host_group(dist.group.WORLD, purpose)


def gather[T](value: T, group: dist.ProcessGroup | None = None) -> list[T]:
    """Every rank's value, on every rank."""
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value, group=group or host_group())
    return values


def from_first_rank[T](compute: Callable[[], T], group: dist.ProcessGroup | None = None) -> T:
    """Run `compute` on rank 0 alone and give its result, or its refusal, to all."""
    outcome: list[Any] = [None]
    if dist.get_rank() == 0:
        try:
            outcome = [compute()]
        except BridgeError as error:
            outcome = [error]
    if dist.get_world_size() > 1:
        dist.broadcast_object_list(outcome, src=0, group=group or host_group())
    if isinstance(outcome[0], BridgeError):
        raise outcome[0]
    return outcome[0]


def together[T](compute: Callable[[], T]) -> T:
    """Run `compute` on every rank. If it refuses on one, it does on all, so that they can still save."""
    error = None
    try:
        result = compute()
    except BridgeError as refusal:
        error = refusal
    dist.all_reduce(refusals := torch.tensor(int(error is not None), device="cpu"), group=host_group())
    if refusals:
        raise next(filter(None, gather(error)))
    return result


def require_same(values: Mapping[str, Any], advice: str) -> None:
    """Refuses on all ranks if any has other values than rank 0."""
    first = from_first_rank(lambda: values)

    def compare() -> None:
        for key in (key for key in {**first, **values} if first.get(key) != values.get(key)):
            raise BridgeError(
                f"Ranks 0 and {dist.get_rank()} differ in {key} ({first.get(key)} and {values.get(key)}). {advice}"
            )

    together(compare)


def first_rank_first[T](compute: Callable[[], T]) -> T:
    """Run `compute` on rank 0, then on the others, which find what it downloaded or cached."""
    results: list[T] = []
    from_first_rank(lambda: results.append(compute()))
    return together(lambda: results[0] if results else compute())
