"""Peak memory of tokenising and reading chat data of several sizes.

The tokenizer looks up whole words, so that a gigabyte takes minutes on a laptop: the times say nothing about a real one.
"""

import argparse
import json
import random
import re
import resource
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


def measure(folder: Path, phase: str) -> None:
    from bridge.data.config import DatasetConfig
    from bridge.data.corpus import open_corpus

    start = time.monotonic()
    config = DatasetConfig(
        path=str(folder / "chat.jsonl"), cache_dir=str(folder / "cache"), streaming=phase == "stream", num_workers=2
    )
    corpus = open_corpus(config, tokenizer_folder=folder, vocab_size=2000, seq_length=1024, seed=0)
    for _ in range(0 if phase == "prepare" else SAMPLES):
        corpus.feed.take(1)
    status = {key: int(size) for key, size in re.findall(r"(\w+):\s+(\d+) kB", Path("/proc/self/status").read_text())}
    worker = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss  # of those that have ended
    sizes = (f"{size / 1024:.0f}" if size else "-" for size in (status["VmHWM"], status["RssAnon"], worker))
    print(*sizes, f"{time.monotonic() - start:.0f}", sep=" | ", end=" |\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, nargs="+", default=[0.1, 1.0])
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        return measure(Path(args.measure[0]), args.measure[1])
    print(
        "| Data | Job | Peak resident MiB | Own MiB at the end | A worker's peak MiB | Seconds |\n" + "|---" * 6 + "|"
    )
    for gigabytes in args.gigabytes:
        with tempfile.TemporaryDirectory() as folder:
            write_inputs(Path(folder), gigabytes)
            for phase, job in PHASES.items():  # each in a new process, since a peak never falls
                print(f"| {gigabytes:g} GB | {job} | ", end="", flush=True)
                subprocess.run([sys.executable, __file__, "--measure", folder, phase], check=True)


if __name__ == "__main__":
    main()
