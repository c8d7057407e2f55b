"""Training on FastVideo's parquet files."""

import json
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from bridge.data import clips
from bridge.data.clip import NOISE_LEVELS
from bridge.data.config import DatasetConfig
from bridge.data.latents import write_latents
from bridge.data.readers import read_file
from bridge.errors import BridgeError

ROW_BYTES = (4 * 2 * 2 * 4 + 3 * 6) * 4


def write(file, numbers, group_rows=4):
    """Each row's tensors hold its number."""
    file.parent.mkdir(parents=True, exist_ok=True)
    rows = [(torch.full((4, 2, 2, 4), number), torch.full((3, 6), -number), f"clip {number}") for number in numbers]
    write_latents(file, rows, group_rows * ROW_BYTES)
    return file


def edit(file, row, **values):
    table = pq.read_table(file)
    rows = table.to_pylist()
    rows[row] |= values
    pq.write_table(pa.Table.from_pylist(rows, table.schema), file, row_group_size=2, compression="zstd")


def open_clips(path, seed=1, **keys):
    config = DatasetConfig(path=path and str(path), **keys)
    return clips.open_clips(config, channels=4, text_width=6, patch=(1, 2, 2), seed=seed)


def numbers(taken):
    return [int(clip.load()[0].max()) for clip in taken]


@pytest.fixture
def reads(monkeypatch):
    """The row groups whose tensors are read."""
    found, read = [], pq.ParquetFile.read_row_group

    def counted(parquet, number, *args, **kwargs):
        found.append(number)
        return read(parquet, number, *args, **kwargs)

    monkeypatch.setattr(pq.ParquetFile, "read_row_group", counted)
    return found


def test_fastvideos_folder_is_read_as_it_is(tmp_path):
    write(tmp_path / "combined_parquet_dataset/worker_0/data_chunk_0.parquet", range(5))
    write(tmp_path / "combined_parquet_dataset/worker_1/data_chunk_0.parquet", range(5, 7))
    prompts = write(tmp_path / "validation_parquet_dataset/worker_0/data_chunk_0.parquet", [9])
    edit(prompts, 0, vae_latent_bytes=b"", vae_latent_shape=[], vae_latent_dtype="")
    corpus = open_clips(tmp_path, shuffle=False, streaming=True)
    taken = corpus.feed.take(9)
    assert (corpus.epoch_size, corpus.streamed, len(corpus.validation)) == (7, False, 0)
    assert numbers(taken) == [*range(7), 0, 1] and [clip.draw for clip in taken] == list(range(9))
    assert (taken[4].shape, taken[4].text_length) == ((4, 2, 2, 4), 3)
    assert taken[4].origin.endswith("worker_0/data_chunk_0.parquet:5")
    assert torch.equal(taken[4].load()[1], torch.full((3, 6), -4.0))


@pytest.mark.parametrize("name", ["float32", "float16", "torch.bfloat16"])
def test_dtypes_images_and_a_batch_axis_are_read(tmp_path, name):
    dtype, file = getattr(torch, name.removeprefix("torch.")), write(tmp_path / "a.parquet", [0])
    tensors = {"vae_latent": torch.randn(4, 2, 6).to(dtype), "text_embedding": torch.randn(1, 5, 6).to(dtype)}
    for column, tensor in tensors.items():
        parts = {"bytes": tensor.view(torch.uint8).numpy().tobytes(), "shape": list(tensor.shape), "dtype": name}
        edit(file, 0, **{f"{column}_{part}": value for part, value in parts.items()})
    latent, text = open_clips(file).feed.take(1)[0].load()
    assert torch.equal(latent, tensors["vae_latent"][:, None].float()) and latent.dtype == torch.float32
    assert torch.equal(text, tensors["text_embedding"][0].float())


def test_an_epoch_is_shuffled_and_reads_each_row_group_once(tmp_path, monkeypatch, reads):
    monkeypatch.setattr(clips, "WINDOW_BYTES", 12 * ROW_BYTES)
    feed = open_clips(file := write(tmp_path / "a.parquet", range(78))).feed
    taken = feed.take(78)
    assert not reads
    first = numbers(taken)
    assert sorted(first) == list(range(78)) and sorted(reads) == list(range(20))
    assert len({number // 4 for number in first[:8]}) == 3 and reads != sorted(reads)
    second = numbers(feed.take(78))
    assert sorted(second) == sorted(first) and second != first
    assert len(reads) >= 36  # no more than a window stayed in memory
    assert numbers(open_clips(file, seed=2).feed.take(78)) != first
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda clip: numbers([clip])[0], open_clips(file).feed.take(78))) == first


def test_a_blend_resumes_exactly(tmp_path, monkeypatch):
    monkeypatch.setattr(clips, "WINDOW_BYTES", 16 * ROW_BYTES)
    blend = [3, str(write(tmp_path / "a.parquet", range(18))), 1, str(write(tmp_path / "b.parquet", range(50, 55)))]
    corpus, resumed = open_clips(None, blend=blend), open_clips(None, blend=blend).feed
    assert sum(number >= 50 for number in numbers(corpus.feed.take(28))) == 7 and corpus.epoch_size is None
    resumed.seek(json.loads(json.dumps(corpus.feed.position())))
    expected, found = ([(clip.origin, clip.draw) for clip in feed.take(30)] for feed in (corpus.feed, resumed))
    assert found == expected and found[0][1] == 28


def test_validation_has_each_clip_at_each_level(tmp_path):
    file = write(tmp_path / "a.parquet", range(12), group_rows=1)
    corpus = open_clips(file, validation_fraction=0.25)
    held = numbers(corpus.validation[::5])
    assert sorted(held + numbers(corpus.feed.take(corpus.epoch_size))) == list(range(12)) and len(held) == 3
    assert numbers(corpus.validation) == [number for number in held for _ in NOISE_LEVELS]
    assert [(clip.draw, clip.noise_level) for clip in corpus.validation] == list(enumerate(NOISE_LEVELS * 3))
    assert numbers(open_clips(file, seed=7, validation_fraction=0.25).validation[::5]) == held
    other = str(write(tmp_path / "b.parquet", [40]))
    assert numbers(open_clips(file, validation_path=other).validation) == [40] * 5


def test_the_fingerprint_follows_content(tmp_path):
    file = write(tmp_path / "a.parquet", range(3))
    before = open_clips(file).fingerprint
    assert open_clips(file.rename(tmp_path / "b.parquet")).fingerprint == before
    assert open_clips(write(file, range(1, 4))).fingerprint != before


def test_a_hub_set_is_read_from_its_snapshot(tmp_path, monkeypatch):
    write(tmp_path / "v2/combined_parquet_dataset/a.parquet", range(3))
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, revision, **_: tmp_path / revision)
    assert open_clips("someone/latents", revision="v2").epoch_size == 3


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"vae_latent_shape": [16, 2, 2, 4]}, "16 channels, but the model takes 4"),
        ({"vae_latent_shape": [4, 2, 3, 4]}, r"patch of \[1, 2, 2\] does not divide"),
        ({"vae_latent_shape": None}, r"vae_latent_shape is \[\]"),
        ({"text_embedding_shape": [3, 8]}, "8 wide"),
        ({"text_embedding_shape": [513, 6]}, "513 tokens"),
        ({"text_embedding_dtype": "int8"}, "'int8'"),
    ],
)
def test_a_row_that_does_not_fit_is_refused_up_front(tmp_path, values, message):
    edit(file := write(tmp_path / "a.parquet", range(4)), 2, **values)
    with pytest.raises(BridgeError, match=rf"a.parquet:3: .*{message}"):
        open_clips(file)


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"1234", "has 4 bytes"), (None, "has 0 bytes"), (torch.full((64,), torch.inf).numpy().tobytes(), "holds NaN")],
    ids=["short", "null", "infinite"],
)
def test_a_damaged_tensor_is_refused_when_loaded(tmp_path, content, message):
    edit(file := write(tmp_path / "a.parquet", range(4)), 3, vae_latent_bytes=content)
    *good, bad = open_clips(file, shuffle=False).feed.take(4)
    assert numbers(good) == [0, 1, 2]
    with pytest.raises(BridgeError, match=f"a.parquet:4: vae_latent {message}"):
        bad.load()


def test_other_data_is_refused(tmp_path):
    (tmp_path / "videos").mkdir()
    for name in ("list.jsonl", "videos/a.mp4", "cut.parquet"):
        (tmp_path / name).write_text("{}")
    pq.write_table(pa.table({"text": ["a"]}), tmp_path / "text.parquet")
    write(tmp_path / "empty.parquet", [])
    for name in ("list.jsonl", "videos", "videos/a.mp4", "text.parquet", "empty.parquet"):
        with pytest.raises(BridgeError, match="bridge data prepare"):
            open_clips(tmp_path / name)
    with pytest.raises(BridgeError, match=r"cut.parquet cannot be read"):
        open_clips(tmp_path / "cut.parquet")
    with pytest.raises(BridgeError, match="holds video latents"):
        next(read_file(write(tmp_path / "a.parquet", [0]), "line"))


@pytest.mark.parametrize("keys", [{"overlong": "drop"}, {"video_fps": 8}, {"revision": "a"}, {"shuffle_buffer": 5}])
def test_idle_keys_are_refused(tmp_path, keys):
    with pytest.raises(BridgeError, match=f"dataset.{next(iter(keys))} has no effect"):
        open_clips(write(tmp_path / "a.parquet", [0]), **keys)
