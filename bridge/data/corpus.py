"""Opens a run's data."""

import bisect
import itertools
from dataclasses import replace
from pathlib import Path

from bridge.data.cache import SAMPLED_BYTES, digest_of
from bridge.data.config import VISION_KEYS, DatasetConfig
from bridge.data.documents import Documents, Samples, cut_samples, mock_samples, require_supervision
from bridge.data.encoder import Encoder
from bridge.data.indexed import open_indexed
from bridge.data.order import BlendedFeed, shuffled
from bridge.data.prepared import open_prepared, source_key
from bridge.data.readers import file_format
from bridge.data.sample import Corpus, Sample
from bridge.data.sources import Source, find_source
from bridge.data.stream import StreamFeed
from bridge.data.vision import Vision
from bridge.errors import BridgeError


def open_corpus(
    config: DatasetConfig,
    *,
    tokenizer_folder: Path,
    vocab_size: int,
    seq_length: int,
    seed: int,
    trust_remote_code: bool = False,
) -> Corpus:
    """Tokenises and checks what is not in the cache yet. Any number of processes may call this at once."""
    config.check()
    paths, weights = config.weighted_paths()
    sources, held_out = [find_source(path, config) for path in paths], _validation_sources(config)
    _refuse_idle_keys(config, sources + held_out)
    Vision.of(config, tokenizer_folder, trust_remote_code)  # refuses limits that the model cannot apply
    order_seed = seed if config.shuffle else None

    def prepare(source: Source) -> tuple[Samples, str]:
        documents = open_documents(source, tokenizer_folder, vocab_size, trust_remote_code)
        samples = cut_samples(documents, source.config, seq_length, vocab_size)
        require_supervision(samples.supervised(), source.path, seq_length)
        shaped = documents.labels is None or config.overlong != "error"  # else the length changes no sample
        return samples, digest_of(documents.digest, shaped and [seq_length, config.overlong])

    validation = [prepare(source)[0] for source in held_out]
    settings = (config.shuffle, config.attend_across_documents, float(config.validation_fraction))
    if config.streaming:
        encoder = Encoder(config, tokenizer_folder, trust_remote_code)
        content = source_key(sources[0], encoder, SAMPLED_BYTES // max(1, len(sources[0].files)))
        fingerprint = digest_of(content, seq_length, config.overlong, config.shuffle_buffer, settings)
        stream = StreamFeed(sources[0], encoder, seq_length, vocab_size, order_seed)
        return Corpus(stream, None, _chain(validation), fingerprint, streamed=True)
    mock = (mock_samples(seq_length, vocab_size, seed), digest_of("mock", seq_length, vocab_size))
    prepared = [prepare(source) for source in sources] or [mock]
    training = [samples for samples, _ in prepared]
    if config.validation_fraction:
        splits = [_hold_out(samples, config.validation_fraction) for samples in training]
        training, validation = [kept for kept, _ in splits], [held for _, held in splits]
    sizes = [len(samples) for samples in training]
    feed = BlendedFeed(training, weights or sizes, order_seed)
    # Weighted sources end their epochs at different times.
    epoch_size = sum(sizes) if sources and (weights is None or len(sources) == 1) else None
    fingerprint = digest_of([digest for _, digest in prepared], feed.shares.round(12).tolist(), settings)
    return Corpus(feed, epoch_size, _chain(validation), fingerprint)


def open_documents(source: Source, tokenizer_folder: Path, vocab_size: int, trust_remote_code: bool) -> Documents:
    if source.indexed:
        return open_indexed(source, vocab_size)
    return open_prepared(source, Encoder(source.config, tokenizer_folder, trust_remote_code, verify=True), vocab_size)


def _validation_sources(config: DatasetConfig) -> list[Source]:
    if not (config.validation_path or config.validation_split):
        return []
    path = config.validation_path or str(config.path)
    own = replace(config, streaming=False, split="train", type="auto" if config.type == "mock" else config.type)
    if path != config.path:
        own = replace(own, subset=None, revision=None)
    source = find_source(path, own)
    if source.files:
        config.refuse(f"on {path}, which is not a hub data set", "validation_split")
        return [source]
    return [replace(source, config=replace(own, split=config.validation_split or "validation"))]


def _refuse_idle_keys(config: DatasetConfig, sources: list[Source]) -> None:
    if not any(file_format(file) == "text" for source in sources for file in source.files):
        config.refuse("without a .txt file", "sample_by")
    if all(source.indexed for source in sources):
        config.refuse("on data that has no columns", "columns", "media_folder", *VISION_KEYS)


def _hold_out(samples: Samples, fraction: float) -> tuple[Samples, Samples]:
    """The same samples are held out under every seed, so that runs can be compared."""
    size = len(samples)
    count = max(1, round(size * fraction))
    if count >= size:
        raise BridgeError(
            f"dataset.validation_fraction={fraction} leaves none of {size} samples to train on. Lower it."
        )

    # One from each of `count` even stretches: both parts keep the data's order, and need no table.
    def held(index: int) -> int:
        start, stop = index * size // count, (index + 1) * size // count
        return start + shuffled(0, stop - start, f"held out {index}")

    def kept(index: int) -> Sample:
        stretch = bisect.bisect_right(range(count), index, key=lambda each: (each + 1) * size // count - each - 1)
        return samples[index + stretch + (index + stretch >= held(stretch))]

    return Samples(size - count, kept), Samples(count, lambda index: samples[held(index)])


def _chain(parts: list[Samples]) -> Samples:
    starts = [0, *itertools.accumulate(map(len, parts))]

    def sample(index: int) -> Sample:
        part = bisect.bisect_right(starts, index) - 1
        return parts[part][index - starts[part]]

    return Samples(starts[-1], sample)
