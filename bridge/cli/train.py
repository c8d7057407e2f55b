"""`bridge train`, `bridge verify`, `bridge rehearse` and `bridge recipes`."""

import argparse
import os
import sys
from typing import Any

from bridge.cli.options import add_config_options, add_nproc_option, config_from
from bridge.errors import require_at_least
from bridge.runtime.fork_server import start_early


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("train", help="pretrain or fine-tune a model")
    parser.add_argument("recipe", help="pretrain, finetune, lora, a name from `bridge recipes`, or my.module:function")
    add_config_options(parser)
    add_nproc_option(parser)
    parser.add_argument("--dry-run", action="store_true", help="check and print the settings, with no download")
    parser.set_defaults(run=_train, if_interrupted="The same checkpoint.save resumes from its newest checkpoint.")

    parser = commands.add_parser("verify", help="compare a model on a layout with its Hugging Face implementation")
    parser.add_argument("model", help="a hub id, a Hugging Face folder or a checkpoint")
    add_config_options(parser, ["--pretrained-checkpoint"])
    add_nproc_option(parser)
    parser.set_defaults(run=_verify)

    parser = commands.add_parser("rehearse", help="run a job's layout on CPU with a shrunken model, beside one rank")
    parser.add_argument("recipe", help="as for train")
    parser.add_argument("--gpus", type=int, required=True, metavar="N", help="how many the job will have")
    add_config_options(parser)
    parser.set_defaults(run=_rehearse)

    commands.add_parser("recipes", help="list the recipes").set_defaults(run=_list_recipes)


def _train(args: argparse.Namespace) -> None:
    config = config_from(args, args.recipe)
    start_early(None if args.dry_run else args.nproc)
    from bridge import api
    from bridge.training.checks import check_offline
    from bridge.training.overrides import to_yaml

    if args.dry_run:
        check_offline(config, args.nproc)
        print(to_yaml(config), end="")
    elif args.recipe.endswith(("finetune", "_finetune_config", "_sft_config")):
        api.finetune(config, args.nproc)
    else:
        api.pretrain(config, args.nproc)


def _verify(args: argparse.Namespace) -> None:
    args.overrides = [f"model.hf_path={args.model}", *args.overrides]
    config = config_from(args, "bridge.preflight.verify:recipe")
    start_early(args.nproc)
    from bridge.preflight.verify import verify

    if report := verify(config, args.nproc):  # only rank 0 has one
        print(report)
        sys.exit(0 if report.matches else 1)


def _rehearse(args: argparse.Namespace) -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    require_at_least(1, {"--gpus": args.gpus})
    config = config_from(args, args.recipe)
    from bridge.preflight.rehearse import rehearse

    print("Rehearsing on CPU, which can take a few minutes.", flush=True)
    print(verdict := rehearse(config, args.gpus, tell=lambda line: print(line, flush=True)))
    sys.exit(0 if verdict.passes else 1)


def _list_recipes(args: argparse.Namespace) -> None:
    from bridge.recipes import RECIPES

    for name, recipe in RECIPES.items():
        model = recipe().model
        print(f"{name:<38}{model.hf_path or recipe.__doc__:<48}{' '.join(model.axes())}".rstrip())
