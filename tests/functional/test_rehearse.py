"""A rehearsal passes on a right layout, and names the axis of a planted fault."""

import shutil

import pytest

from bridge import recipes
from bridge.models.config import ModelConfig
from bridge.models.pretrained import Pretrained
from bridge.preflight.rehearse import rehearse
from bridge.preflight.shrinking import shrink_layout, write_small_model
from bridge.recipes.generic import layout
from bridge.tasks.next_token import NextToken
from bridge.tasks.task import TokenLosses
from tests.support import SHARED, assert_refused, bridge, configured, needs_shared, succeeds, token_rows, write_rows


class CountedOnEveryRank(NextToken):
    """Weighs the gradient by the CP size, and leaves the logged loss right."""

    def forward(self, chunk, batch):
        if isinstance(output := super().forward(chunk, batch), TokenLosses):
            spare = (self.provider.context_parallel_size - 1) * (output.losses - output.losses.detach())
            return output._replace(losses=output.losses + spare)
        return output


def test_a_planted_normalisation_fault_is_named(tiny):
    config, _ = configured(recipes.finetune(str(tiny("llama"))), "cp=2 pp=2 mixed_precision=fp32")
    verdict = rehearse(config, 4, CountedOnEveryRank)
    assert not verdict.passes
    assert verdict.differences["the loss, in training and validation"] < 1e-3
    assert verdict.culprits == ["context parallelism (CP)"]
    assert "FAIL" in str(verdict)


@pytest.mark.wide
def test_it_needs_only_a_config_and_uses_the_jobs_samples(tiny, tmp_path):
    (model := tmp_path / "model").mkdir()
    shutil.copy(tiny("qwen3_vl_moe") / "config.json", model)
    data = write_rows(tmp_path / "rows.jsonl", token_rows(20, longest=100))
    settings = [
        "model.expert_model_parallel_size=2",
        f"dataset.cache_dir={tmp_path}",
        f"checkpoint.save={tmp_path}/run",
    ]
    output = succeeds("rehearse", "lora", "--hf-path", model, "--data-path", data, "--gpus", 2, *settings)
    assert "EP=2 DP=2 on 2 rank(s)" in output
    assert "the job's first" in output
    assert "PASS" in output
    assert not (tmp_path / "run").exists()


@pytest.mark.wide
def test_video(wan):
    assert rehearse(recipes.pretrain(str(wan), vsa_sparsity=0.5, **layout(cp=2)), 2).passes


def test_a_layout_that_the_real_model_refuses(tiny):
    result = bridge("rehearse", "finetune", "--hf-path", tiny(), "--gpus", 5, "model.tensor_model_parallel_size=5")
    assert_refused(result, "does not divide")


@pytest.mark.parametrize(
    ("sizes", "ranks", "most", "expected", "expected_ranks"),
    [
        (layout(tp=8, cp=3), 24, 30, layout(tp=8, cp=3), 24),
        (layout(tp=2, cp=3), 600, 30, layout(tp=2, cp=3), 12),
        (layout(tp=8, pp=16, vp=2, cp=2), 1024, 32, layout(tp=2, pp=4, vp=2, cp=2), 32),
        (layout(tp=2, pp=2, ep=64), 256, 16, layout(tp=2, pp=2, ep=8), 16),
        (layout(tp=2, cp=7), 14, 8, layout(tp=2, cp=2), 4),
    ],
)
def test_dp_shrinks_first_and_every_axis_stays(sizes, ranks, most, expected, expected_ranks):
    assert shrink_layout(ModelConfig(**sizes), ranks, most) == (ModelConfig(**expected), expected_ranks)


@needs_shared
def test_every_published_model_shrinks(tmp_path):
    folders = [path.parent for path in SHARED.glob("published/*/config.json")] + list(SHARED.glob("published/Wan2.1*"))
    for folder in folders:
        small = write_small_model(source := Pretrained.open(folder), ModelConfig(), tmp_path / folder.name, 0)
        assert small.decoder.heads == source.decoder.heads
        assert sum(tensor.nbytes for tensor in small.weights().values()) < 3e7, folder.name
