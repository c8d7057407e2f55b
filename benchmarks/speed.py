"""Training speed and memory beside `transformers`, `peft` and `diffusers`, on random weights.

    python -m benchmarks.speed                        # every row for this machine's device
    python -m benchmarks.speed chat startup --data chats.jsonl
    python -m benchmarks.speed rows-512 --peers all   # which of the peer's settings is the best

Rates are medians over the steps after the warm-up, of real tokens. "gap" is the largest relative difference from
Bridge's loss at any step. The exit status is 1 if a contender fails or the losses disagree.
"""

import argparse
import dataclasses
import re
import sys

import torch

from benchmarks import contenders
from benchmarks.race import race
from benchmarks.report import header, lines_of
from benchmarks.startup import measure_startup
from benchmarks.workloads import CPU_ROWS, GPU_ROWS, Workload, contenders_of, tiny

ROWS = CPU_ROWS | {"startup": CPU_ROWS["chat"]} | GPU_ROWS


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=contenders.__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("rows", nargs="*", choices=list(ROWS), metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--peers", nargs="+", help="all, none, or their names; by default the row's usual ones")
    parser.add_argument("--data", dest="chat_file", help="chats, for SmolLM2's tokenizer; by default synthetic ones")
    parser.add_argument("--steps", type=int, help="with those of the warm-up")
    parser.add_argument("--warmup", type=int)
    parser.add_argument("--batch", type=int, help="samples in a step")
    parser.add_argument("--set", dest="overrides", action="append", metavar="KEY=VALUE", help="in Bridge's config")
    parser.add_argument("--tiny", action="store_true", help="shrink the models and the samples")
    return parser


def _workload(row: str, args: argparse.Namespace, parser: argparse.ArgumentParser) -> Workload:
    given = {key: getattr(args, key) for key in ("chat_file", "steps", "warmup", "batch", "overrides")}
    work = tiny(ROWS[row]) if args.tiny else ROWS[row]
    work = dataclasses.replace(work, **{key: value for key, value in given.items() if value is not None})
    if not 0 <= work.warmup < work.steps or work.batch < 1:
        parser.error(f"{row} needs a sample in each step, and more --steps than its --warmup of {work.warmup}.")
    if work.chat_file and args.tiny:
        parser.error("--tiny has no tokenizer for --data.")
    for peer in contenders_of(work, args.peers)[len(work.targets) :]:
        if not re.fullmatch(contenders.SPELLING, peer):
            parser.error(f"{peer} is no peer. See --help.")
        if work.batch % int(re.split(r"[/+]", peer)[1]):
            parser.error(f"{peer} does not divide the {work.batch} samples of a step of {row}.")
        if not peer.startswith("loop") and work.data not in ("chats", "rows"):
            parser.error(f"The Trainer does not take the {work.data} of {row}. Name loop/N.")
    return work


def main() -> None:
    args = (parser := _parser()).parse_args()
    rows = args.rows or [row for row in ROWS if (row in GPU_ROWS) == torch.cuda.is_available()]
    workloads, has_fault = {row: _workload(row, args, parser) for row in rows}, False
    print(header(), flush=True)
    for row, work in workloads.items():
        if row == "startup":
            lines = measure_startup(work)
        else:
            lines = [line for heat in race(work, contenders_of(work, args.peers)) for line in lines_of(row, work, heat)]
        print(*(line.text for line in lines), sep="\n", flush=True)
        has_fault |= any(line.is_fault for line in lines)
    sys.exit(has_fault)


if __name__ == "__main__":
    main()
