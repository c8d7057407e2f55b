"""`bridge report`."""

import argparse
from pathlib import Path
from typing import Any


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("report", help="draw the loss, gradient norm and throughput of runs")
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a run's folder, or its metrics.jsonl")
    parser.add_argument("--output", type=Path, help="a .png, .svg or .pdf file; a new report.png by default")
    parser.add_argument("--overwrite", action="store_true", help="replace the output if it exists")
    parser.set_defaults(run=_report)


def _report(args: argparse.Namespace) -> None:
    from bridge.training.report import draw_report

    print(f"Wrote {draw_report(args.runs, args.output, args.overwrite)}.")
