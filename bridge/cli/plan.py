"""`bridge plan`."""

import argparse
import json
import shlex
from typing import TYPE_CHECKING, Any

from bridge.cli.options import add_config_options, config_from
from bridge.errors import BridgeError, require_choice

if TYPE_CHECKING:
    from bridge.preflight.plan import Plan, Planner

_SHOWN = 10
_HEADINGS = ("weights", "grads", "optim", "activ", "work", "GiB", "step s", "tokens/s/GPU")


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("plan", help="rank the layouts of a job by predicted speed, with their memory")
    parser.add_argument("recipe", help="as for `bridge train`. Layout settings that you add stay fixed")
    add_config_options(parser)
    parser.add_argument("--gpus", type=int, required=True, metavar="N", help="the number of GPUs")
    parser.add_argument(
        "--gpu", type=str.lower, default="h100", metavar="NAME", help="a100, h100 (default), h200, b200"
    )
    parser.add_argument("--json", action="store_true", help="print every layout that fits as a list, the best first")
    parser.set_defaults(run=_plan)


def _plan(args: argparse.Namespace) -> None:
    config = config_from(args, args.recipe)
    from bridge.preflight.hardware import GPUS
    from bridge.preflight.plan import Planner, chosen_in
    from bridge.training.checks import resolved

    require_choice("--gpu", args.gpu, list(GPUS))
    planner = Planner(resolved(config), args.gpus, GPUS[args.gpu])
    plans = planner.rank(chosen_in(config_from(args, "bridge.preflight.plan:blank")))
    if not args.json:
        _print_table(planner, plans)
        return
    entries = [{"overrides": planner.overrides(plan), "memory_gb": plan.memory_gb, **vars(plan)} for plan in plans]
    print(json.dumps(entries, indent=2))


def _name(planner: "Planner", plan: "Plan") -> str:
    from bridge.preflight.layouts import with_layout

    config = with_layout(planner.config, plan.layout)
    model, ddp = config.model, config.ddp
    words = [*model.axes(planner.gpus), f"MBS={config.train.micro_batch_size}"]
    if model.cp_comm_type:
        words.append(model.cp_comm_type)
    if ddp.shards_parameters:
        words.append("hybrid" if ddp.num_distributed_optimizer_instances > 1 else "sharded")
    if model.recompute_method == "block":
        words.append(f"recompute={model.recompute_num_layers or 1}/chunk")
    elif model.recompute_granularity:
        words.append(f"recompute={model.recompute_granularity}")
    return " ".join(words)


def _print_table(planner: "Planner", plans: list["Plan"]) -> None:
    gpu, train = planner.gpu, planner.config.train
    rows, note = {str(place): plan for place, plan in enumerate(plans[:_SHOWN], 1)}, ""
    try:
        rows["recipe"] = own = planner.predict(planner.job({}))
        note = "The recipe's own layout does not fit.\n" * (own.memory_gb > gpu.usable_gb)
    except BridgeError as refusal:
        note = f"The recipe's own layout is not valid here: {refusal}\n"
    print(
        f"Predictions, not measurements, for {planner.gpus:,} x {gpu.name} and steps of {train.global_batch_size:,} "
        f"samples of {planner.seq_length:,} tokens.\nLayouts that fit in {gpu.usable_gb:.1f} GiB: {len(plans):,}. "
        "Memory is that of the fullest GPU.\n"
    )
    width = max(len(_name(planner, plan)) for plan in rows.values())
    print(f"{'':<8}{'layout':<{width}}", *(f"{heading:>7}" for heading in _HEADINGS))
    for label, plan in rows.items():
        memory = (f"{size:>7.1f}" for size in (*plan.memory_parts_gb.values(), plan.memory_gb))
        speed = f"{plan.step_seconds:>7.2f} {plan.tokens_per_second_per_gpu:>12,.0f}"
        print(f"{label:<8}{_name(planner, plan):<{width}}", *memory, speed)
    print(f"\n{note}For the first, add to `bridge train`:\n{shlex.join(planner.overrides(plans[0]))}")
