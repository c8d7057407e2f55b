"""Video Sparse Attention's Triton kernels. Run by `make test-gpu`."""

import pytest
import torch

from bridge.layers.sparse_attention import sparse_attention
from tests.unit.test_sparse_attention import (
    GRIDS,
    assert_all_tiles_equal_dense,
    assert_matches_reference,
    random_inputs,
    results_of,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("grid", [*GRIDS, (9, 14, 15)])
@pytest.mark.parametrize("scale", [1, 4, 16])
@pytest.mark.parametrize("channels", [10, 128])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_output_and_every_gradient_match_the_reference(grid, scale, channels, dtype):
    for sparsity in (0, 0.5, 0.9):
        assert_matches_reference(sparse_attention, grid, sparsity, scale, dtype, "cuda", channels=channels)
    assert_all_tiles_equal_dense(grid, scale, dtype, "cuda", channels=channels)


def test_results_repeat_to_the_bit_and_the_host_never_waits():
    grid = (9, 30, 30)
    inputs = [x.cuda() for x in random_inputs(grid, dtype=torch.bfloat16, channels=128)]
    first = results_of(sparse_attention, *inputs, grid, 0.8)
    torch.cuda.set_sync_debug_mode("error")
    try:
        second = results_of(sparse_attention, *inputs, grid, 0.8)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(map(torch.equal, first, second))
