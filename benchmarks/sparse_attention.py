"""Video Sparse Attention beside dense SDPA: the time and peak memory of one forward and backward pass.

    python benchmarks/sparse_attention.py [--grid 16 28 52] [--heads 12] [--channels 128] [--tiny]

VSA's figures hold all of it: tiling, the coarse branch, the choice of tiles and the gate. Inputs are random, and memory
is what is allocated on top of them. On one CPU thread the time is the process's own, which other work disturbs less.
"""

import argparse
import functools
import itertools
import math
import statistics
import time

import torch
from torch.nn.functional import scaled_dot_product_attention

from bridge.layers.sparse_attention import sparse_attention
from bridge.runtime.device import current_device, synchronize

ON_GPU = torch.cuda.is_available()


def dense(query, key, value, gate):
    return scaled_dot_product_attention(*(x.transpose(0, 1)[None] for x in (query, key, value)))[0].transpose(0, 1)


def seconds_of(step):
    clock = time.perf_counter if ON_GPU or torch.get_num_threads() > 1 else time.process_time
    synchronize()
    start = clock()
    step()
    synchronize()
    return clock() - start


def peak_bytes_of(step):
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))


def measure(attention, inputs, gradient, repeats):
    def step():
        torch.autograd.grad(attention(*inputs), inputs, gradient, allow_unused=True)

    step()
    return statistics.median(seconds_of(step) for _ in range(repeats)), peak_bytes_of(step)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--grid", type=int, nargs=3, default=(16, 28, 52) if ON_GPU else (8, 32, 32))
    parser.add_argument("--heads", type=int, default=12 if ON_GPU else 2)
    parser.add_argument("--channels", type=int, default=128)
    parser.add_argument("--sparsity", type=float, nargs="+", default=(0.5, 0.8, 0.9))
    dtypes = ["bfloat16", "float32"]
    parser.add_argument("--dtype", nargs="+", choices=dtypes, default=dtypes[:1] if ON_GPU else dtypes)
    parser.add_argument("--repeats", type=int, default=20 if ON_GPU else 3)
    parser.add_argument("--tiny", action="store_true", help="default to 1,024 tokens and 4 heads of 32")
    if parser.parse_args().tiny:
        parser.set_defaults(grid=(4, 16, 16), heads=4, channels=32)
    options = parser.parse_args()

    grid, shape = tuple(options.grid), (math.prod(options.grid), options.heads, options.channels)
    device = torch.cuda.get_device_name() if ON_GPU else f"CPU, threads: {torch.get_num_threads()}"
    print(f"Grid {grid}: {shape[0]} tokens, {shape[1]} heads of {shape[2]}. torch {torch.__version__} on {device}")
    print(f"{'dtype':10}{'attention':12}{'ms':>10}{'peak MiB':>10}{'speed-up':>10}")
    contenders = {"dense SDPA": dense}
    contenders |= {f"VSA {s}": functools.partial(sparse_attention, grid=grid, sparsity=s) for s in options.sparsity}
    for dtype in options.dtype:
        torch.manual_seed(0)
        gradient, *inputs = (torch.randn(shape, dtype=getattr(torch, dtype), device=current_device()) for _ in range(5))
        inputs, baseline = [x.requires_grad_() for x in inputs], None
        for name, attention in contenders.items():
            seconds, peak = measure(attention, inputs, gradient, options.repeats)
            baseline = baseline or seconds
            print(f"{dtype:10}{name:12}{seconds * 1e3:10.1f}{peak / 2**20:10.1f}{baseline / seconds:10.2f}", flush=True)


if __name__ == "__main__":
    main()
