"""The `bridge` command."""

import argparse
import importlib
import os
import re
import signal
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from bridge.cli import convert, data, generate, plan, report, train
from bridge.cli.options import split_overrides, switches_of
from bridge.errors import BridgeError, Preempted


def parse(words: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="bridge", description="Train Hugging Face models on Megatron-Core.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (train, plan, convert, data, generate, report):
        module.add_commands(commands)
    rest, overrides = split_overrides(words, switches_of(parser))
    if not hasattr(args := parser.parse_args(rest), "overrides"):
        return parser.parse_args(words)
    args.overrides = overrides
    return args


def main(words: Sequence[str] | None = None) -> None:
    args = parse(sys.argv[1:] if words is None else words)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(Preempted().code))
    try:
        args.run(args)
    except KeyboardInterrupt:
        sys.exit(130)
    except (BridgeError, OSError) as error:
        _fail(f"bridge: error: {error}")
    except Exception as error:
        if _has_joined() and re.search(r"Connection (closed|reset) by peer", str(error)) and "gloo" in str(error):
            _fail("bridge: error: Another rank has died or cannot be reached. See its log, then run the job again.")
        _fail(traceback.format_exc())


def train_script(recipe: Callable[[], Any]) -> None:
    """Be `bridge train` with this recipe, unless the script's command line names another with --recipe."""
    from bridge.recipes import RECIPES

    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--recipe", default=recipe.__name__)
    args, words = parser.parse_known_args()
    RECIPES.setdefault(recipe.__name__, recipe)
    main(["train", args.recipe, *words])


def _has_joined() -> bool:
    return "torch.distributed" in sys.modules and sys.modules["torch.distributed"].is_initialized()


def _fail(message: str) -> NoReturn:
    def show() -> None:
        print(message, file=sys.stderr, flush=True)

    if _has_joined():
        importlib.import_module("bridge.runtime.launch").report_once(show)
    else:
        if os.environ.get("LOCAL_RANK", "0") != "0":
            time.sleep(10)  # if all ranks have this error, torchrun ends this one once the first has shown it
        show()
    sys.exit(1)
