"""`bridge generate`."""

import argparse
import os
from pathlib import Path
from typing import Any

from bridge.cli.options import add_config_options, add_nproc_option, config_from


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("generate", help="sample a video from a checkpoint or a pipeline")
    parser.add_argument("model", help="a run's folder, one iteration of it, a pipeline's folder or a hub id")
    parser.add_argument("--prompt", required=True)
    parser.add_argument("--output", type=Path, required=True, metavar="FILE.mp4")
    parser.add_argument("--pipeline", help="take the VAE, the text encoder and the scheduler from this one")
    parser.add_argument("--base", help="where a LoRA run's base is, if it has moved")
    parser.add_argument("--ema", action="store_true", help="use the moving average of the weights")
    parser.add_argument("--overwrite", action="store_true", help="replace the output if it exists")
    add_config_options(parser, [])
    add_nproc_option(parser)
    parser.set_defaults(run=_generate)


def _generate(args: argparse.Namespace) -> None:
    args.overrides = [f"model.hf_path={args.model}", *args.overrides]
    config = config_from(args)
    from bridge.training.generation import generate

    options = {
        "pipeline": args.pipeline,
        "base": args.base,
        "averaged": args.ema,
        "overwrite": args.overwrite,
        "nproc": args.nproc,
    }
    generate(config, args.prompt, args.output.expanduser(), **options)
    if os.environ.get("RANK", "0") == "0":
        print(f"Wrote {args.output}.")
