"""Peak memory of tokenising and reading chat data of several sizes.

The tokenizer looks up whole words, so that a gigabyte takes minutes. The times say nothing about a real one.
"""

import argparse
import contextlib
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

WORDS = [f"word{index:020}" for index in range(1000)]
TEMPLATE = (
    "{% for message in messages %}{{ message.role }} {{ message.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)
SAMPLES = 30_000
PHASES = {"prepare": "tokenise", "read": f"read {SAMPLES:,} samples", "stream": f"stream {SAMPLES:,} samples"}


def write_inputs(folder: Path, gigabytes: float) -> None:
    from tokenizers import Tokenizer, models, pre_tokenizers

    vocabulary = {word: index for index, word in enumerate(["?", "user", "assistant", *WORDS])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(["<end>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "TokenizersBackend", "eos_token": "<end>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    rng = random.Random(0)
    with (folder / "chat.jsonl").open("wb") as file:
        while file.tell() < gigabytes * 1e9:
            turns = [{"role": role, "content": " ".join(rng.choices(WORDS, k=60))} for role in ("user", "assistant")]
            file.write(json.dumps({"messages": turns}).encode() + b"\n")


def run_phase(folder: Path, phase: str) -> None:
    from bridge.data.config import DatasetConfig
    from bridge.data.corpus import open_corpus

    config = DatasetConfig(
        path=str(folder / "chat.jsonl"), cache_dir=str(folder / "cache"), streaming=phase == "stream", num_workers=2
    )
    corpus = open_corpus(config, tokenizer_folder=folder, vocab_size=2000, seq_length=1024, seed=0)
    for _ in range(0 if phase == "prepare" else SAMPLES):
        corpus.feed.take(1)


def measure(folder: str, phase: str) -> list[float]:
    """In a new process. Own memory leaves out mapped files, which the system can take back at any time."""
    start, resident, own = time.monotonic(), 0, 0
    process = subprocess.Popen([sys.executable, __file__, "--phase", folder, phase])
    while process.poll() is None:
        with contextlib.suppress(OSError, KeyError):  # a process may end while it is looked at
            tasks = Path(f"/proc/{process.pid}/task").glob("*/children")
            workers = [pid for task in tasks for pid in task.read_text().split()]
            sizes = [memory_of(pid) for pid in [process.pid, *workers]]
            resident, own = max(resident, sizes[0]["VmHWM"]), max(own, sum(size["RssAnon"] for size in sizes))
        time.sleep(0.1)
    if process.returncode:
        sys.exit(process.returncode)
    return [resident / 1024, own / 1024, time.monotonic() - start]


def memory_of(pid: int | str) -> dict[str, int]:
    return {key: int(size) for key, size in re.findall(r"(\w+):\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, nargs="+", default=[0.1, 1.0])
    parser.add_argument("--phase", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.phase:
        return run_phase(Path(args.phase[0]), args.phase[1])
    print("| Job | Data | Peak resident MiB, main process | Peak own MiB, with workers | Seconds |")
    print("|---" * 5 + "|")
    for gigabytes in args.gigabytes:
        with tempfile.TemporaryDirectory() as folder:
            write_inputs(Path(folder), gigabytes)
            for phase, job in PHASES.items():
                figures = " | ".join(f"{figure:.0f}" for figure in measure(folder, phase))
                print(f"| {job} | {gigabytes:g} GB | {figures} |", flush=True)


if __name__ == "__main__":
    main()
