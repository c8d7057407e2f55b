"""The options that commands share, and the config that they make."""

import argparse
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from bridge.training.config import Config

# Each is another spelling of a setting.
FLAGS = {
    "--hf-path": ("model.hf_path", "the model: a hub id or a folder"),
    "--data-path": ("dataset.path", "the data: a file, folder, glob or hub id"),
    "--dataset-type": ("dataset.type", "the kind of data, if it is not to be recognised"),
    "--pretrained-checkpoint": ("checkpoint.pretrained_checkpoint", "weights to start from, in any supported form"),
}


def add_config_options(parser: argparse.ArgumentParser, flags: Sequence[str] = tuple(FLAGS)) -> None:
    for flag in flags:
        parser.add_argument(flag, metavar=flag.split("-")[-1].upper(), help=FLAGS[flag][1])
    parser.add_argument("--config", type=Path, action="append", default=[], metavar="FILE.yaml", help="settings")
    parser.epilog = "Settings follow as section.key=value, in any order with the options. The last of a key wins."
    parser.allow_abbrev = False
    parser.set_defaults(overrides=[])


def add_nproc_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--nproc", type=int, metavar="N", help="start N ranks on this machine")


def switches_of(parser: argparse.ArgumentParser) -> set[str]:
    """The options of all commands that take no value."""
    found = {name for action in parser._actions if action.nargs == 0 for name in action.option_strings}
    commands = [action.choices for action in parser._actions if isinstance(action.choices, dict)]
    return found.union(*(switches_of(command) for choices in commands for command in choices.values()))


def split_overrides(words: Sequence[str], switches: Collection[str]) -> tuple[list[str], list[str]]:
    """The words for argparse, and the settings in the order given, with those that flags stand for."""
    rest: list[str] = []
    overrides = []
    for previous, word in zip(["", *words], words, strict=False):
        flag, equals, value = word.partition("=")
        flag = flag.replace("_", "-") if flag.startswith("--") else flag  # Megatron-Bridge's scripts take --hf_path
        is_value = previous.startswith("--") and "=" not in previous and rest[-1] not in switches
        if is_value and rest[-1] in FLAGS:
            overrides.append(f"{FLAGS[rest[-1]][0]}={word}")
        elif equals and flag in FLAGS:
            overrides.append(f"{FLAGS[flag][0]}={value}")
        elif equals and not is_value and re.fullmatch(r"\+*\w[\w.]*", flag):
            overrides.append(word)
            continue
        rest.append(word if is_value else flag + equals + value)
    return rest, overrides


def config_from(args: argparse.Namespace, recipe: str = "finetune") -> "Config":
    """The recipe, then the YAML files, then the command line from left to right."""
    from bridge.recipes import load_recipe
    from bridge.training.overrides import apply_override, apply_yaml

    config = load_recipe(recipe)
    for path in args.config:
        apply_yaml(config, path)
    for override in args.overrides:
        apply_override(config, override)
    return config
