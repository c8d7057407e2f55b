"""Recipes, overrides and the command line."""

import copy
import dataclasses
import pickle
import subprocess
import sys

import pytest
import torch
import transformers
import yaml

from bridge import Config, recipes
from bridge.training.checks import check_config
from bridge.training.schedule import Schedule
from tests.support import assert_refused, bridge, configured, succeeds


def dry_run(*words):
    return yaml.safe_load(succeeds("train", "--dry-run", *words))


def test_the_recipe_then_the_file_then_the_line_from_left_to_right(tmp_path):
    path = tmp_path / "settings.yaml"
    path.write_bytes(b"\xef\xbb\xbfoptimizer:\r\n  lr: 2e-4\r\n  clip_grad: 2\r\nddp:\r\ndataset.seq_length: 64\r\n")
    words = ["optimizer.clip_grad=3", "llama3_8b_finetune_config", "model.hf_path=a/b", "--config", path]
    config = dry_run(
        *words,
        "--hf_path=c/d",
        "validation.eval_iters=1",
        "train.eval_iters=2",
        "--data-path",
        "x=1",
        "dataset.validation_path=y",
    )
    assert (config["optimizer"]["lr"], config["optimizer"]["clip_grad"]) == (2e-4, 3.0)
    assert (config["model"]["hf_path"], config["model"]["seq_length"]) == ("c/d", 64)
    assert (config["train"]["eval_iters"], config["dataset"]["path"]) == (2, "x=1")
    assert config["model"]["tensor_model_parallel_size"] == 2


def test_printed_settings_read_back(tmp_path):
    words = ["model.hf_config.rope_parameters.factor=2.0", "dataset.columns.prompt=q", "logger.sample_prompts=[a,b]"]
    (path := tmp_path / "all.yaml").write_text(printed := succeeds("train", "pretrain", "--dry-run", *words))
    assert succeeds("train", "finetune", "--dry-run", "--config", path) == printed


@pytest.mark.parametrize("text", ["007", "1e3", "${HOME}/a: b #c", "[x", "???", "${"])
def test_text_stays_text(text):
    assert dry_run("finetune", f"checkpoint.save={text}")["checkpoint"]["save"] == text


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ("lr=1", "Did you mean optimizer.lr?"),
        ("model.context_paralel_size=2", "Did you mean model.context_parallel_size?"),
        ("train.train_iters=many", "train.train_iters takes int"),
        ("train.train_iters=1.5", "train.train_iters takes int"),
        ("train.global_batch_size=0", "at least 1"),
        ("optimizer.lr=nan", "optimizer.lr"),
        ("optimizer.min_lr=1", "must not be above"),
        ("scheduler.lr_decay_style=constant optimizer.min_lr=0", "never falls"),
        ("optimizer.learning_rate=1", "Did you mean optimizer.lr?"),
        ("dataset.path=a.jsonl train.eval_iters=2", "no validation data"),
        ("mixed_precision=fp16", "bf16_mixed"),
        ("model.recompute_method=block", "recompute_granularity=full"),
        ("model.virtual_pipeline_model_parallel_size=2", "pipeline_model_parallel_size of 2"),
        ("model.hierarchical_context_parallel_sizes=[2,2]", "one level"),
        ("model.hierarchical_context_parallel_sizes=[2", "cannot be read"),
        ("dataset.overlong=cut", "truncate"),
    ],
)
def test_bad_settings(setting, named):
    assert_refused(bridge("train", "finetune", "--dry-run", *setting.split()), named)


def test_a_misspelt_field_raises_and_names_the_nearest():
    with pytest.raises(AttributeError, match=r"Did you mean model\.context_parallel_size"):
        Config().model.context_paralel_size = 3
    with pytest.raises(AttributeError, match=r"Did you mean checkpoint\.save_interval"):
        Config().train.save_interval = 3
    with pytest.raises(AttributeError, match="Did you mean train"):
        Config().trian = None


@pytest.mark.parametrize(
    "copied", [lambda config: config, copy.deepcopy, lambda config: pickle.loads(pickle.dumps(config))]
)
def test_aliases_work_in_python(copied):
    config = copied(original := Config())
    config.dataset.seq_length, config.train.global_batch_size = 128, 7
    assert (config.model.seq_length, config.dataset.global_batch_size) == (128, 7)
    assert config is original or original == Config()


def test_an_alias_never_reaches_another_config():
    first = Config()
    detached = copy.copy(first.dataset)
    with pytest.raises(AttributeError):
        detached.seq_length = 7
    second = dataclasses.replace(first, model=dataclasses.replace(first.model))
    for config in (first, second):
        with pytest.raises(AttributeError, match=r"Use model\.seq_length"):
            config.dataset.seq_length = 7
    assert first == second == Config()
    second.dataset = detached
    second.dataset.seq_length = 7
    assert (first.model.seq_length, second.model.seq_length) == (None, 7)


def test_recipes(tmp_path, monkeypatch):
    listed = [line.split()[0] for line in succeeds("recipes").splitlines()]
    assert {"pretrain", "llama32_1b_sft_config", "llama31_405b_pretrain_config"} <= set(listed)
    for name in listed:
        check_config(config := recipes.load_recipe(name))
        assert config.model.load_weights == ("pretrain" not in name)
    assert recipes.qwen3_8b_finetune_config is recipes.qwen3_8b_sft_config
    assert_refused(bridge("train", "llama3_8b"), "Did you mean llama3_8b_sft_config?")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text("from bridge.recipes import *\ndef recipe(): return pretrain('a/b')")
    assert dry_run("mine:recipe")["model"]["hf_path"] == "a/b"


def test_help_imports_nothing_heavy():
    script = "import sys; from bridge.cli.main import parse; parse(['recipes']); print(*sys.modules)"
    assert not {"torch", "numpy"} & set(subprocess.check_output([sys.executable, "-c", script], text=True).split())


@pytest.mark.parametrize(
    ("layout", "name", "options"),
    [
        ("scheduler.lr_decay_style=cosine", "cosine_with_min_lr", {"min_lr_rate": 0.1}),
        ("scheduler.lr_decay_style=linear optimizer.min_lr=0", "linear", {}),
        ("scheduler.lr_decay_style=constant", "constant_with_warmup", {}),
        (
            "scheduler.lr_decay_style=WSD scheduler.lr_wsd_decay_iters=8",
            "warmup_stable_decay",
            {"num_decay_steps": 8, "decay_type": "linear", "warmup_type": "linear"},
        ),
    ],
)
def test_schedules_equal_those_of_transformers(layout, name, options):
    floor = ["optimizer.min_lr=0"] * (name == "warmup_stable_decay")
    config, _ = configured(Config(), layout, "optimizer.lr=1", "scheduler.lr_warmup_iters=5", *floor)
    reference = transformers.get_scheduler(name, torch.optim.SGD([torch.ones(1)], lr=1), 5, 30, options)
    expected = [reference.lr_lambdas[0](done) for done in range(30)]
    assert [Schedule.of(config, 30).rate(step) for step in range(1, 31)] == pytest.approx(expected)
