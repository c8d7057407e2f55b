"""Drawing the metrics of runs."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bridge.data.readers import read_lines
from bridge.errors import BridgeError, needing
from bridge.limits import parse_json
from bridge.weights.output import refuse_existing_file

_PANELS = {"loss": "Loss", "grad_norm": "Gradient norm", "tokens_per_second": "Tokens/s"}


def read_metrics(run: Path) -> list[dict[str, Any]]:
    if not (path := run / "metrics.jsonl" if run.is_dir() else run).is_file():
        raise BridgeError(f"{path} does not exist. Name the folder of a run that has logged a step.")
    records = []
    for number, line in enumerate(read_lines(path), start=1):
        try:
            record = parse_json(line)
            records.append({name: record[name] for name in ("split", "iteration", *_PANELS)})
        except (ValueError, KeyError, TypeError):
            if line.strip() and line.endswith("\n"):  # a live run's last line may still be on its way
                raise BridgeError(f"{path}:{number} is not a line of a run's metrics.") from None
    if not records:
        raise BridgeError(f"{path} holds no step yet.")
    return records


def draw_report(runs: Sequence[Path], output: Path | None = None, overwrite: bool = False) -> Path:
    with needing("report"):
        from matplotlib.figure import Figure
    names = (Path(f"report{f'-{number}' * bool(number)}.png") for number in itertools.count())
    output = output or next(path for path in names if overwrite or not path.exists())
    refuse_existing_file(output, overwrite)
    if output.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise BridgeError(f"{output} should end in .png, .svg or .pdf.")
    figure = Figure(figsize=(9, 9), layout="constrained")
    panels = dict(zip(_PANELS, figure.subplots(len(_PANELS), sharex=True), strict=True))
    legend = {}
    for colour, run in enumerate(runs):
        records = read_metrics(run)
        for split, style, drawn in (("train", "-", list(_PANELS)), ("validation", "o--", ["loss"])):
            steps = [record for record in records if record["split"] == split]
            for name in drawn if steps else []:
                points = [step["iteration"] for step in steps], [step[name] for step in steps]
                (line,) = panels[name].plot(
                    *points, "o" if len(steps) == 1 else style, color=f"C{colour}", markersize=4
                )
                legend[str(run).replace("$", r"\$") + " (validation)" * (split == "validation")] = line
    for name, panel in panels.items():
        panel.set_ylabel(_PANELS[name])
        panel.grid(alpha=0.3)
    panels["loss"].legend(legend.values(), legend.keys())
    panels["tokens_per_second"].set(xlabel="Step", ylim=(0, 1.05 * panels["tokens_per_second"].get_ylim()[1]))
    panels["tokens_per_second"].locator_params("x", integer=True)
    figure.savefig(output, dpi=120)
    return output
