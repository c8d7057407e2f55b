"""An image or a video as a record gives it: its size, and its frames."""

import contextlib
import hashlib
import io
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from bridge.data.faults import BadRecord
from bridge.errors import BridgeError, needing
from bridge.limits import IMAGE_PIXELS, PastLimit, require_within

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff", ".avif")
VIDEO_SUFFIXES = (".mp4", ".mov", ".mkv", ".webm", ".avi", ".m4v", ".mpg", ".mpeg", ".gif")
_ORIENTATION = 0x0112  # the EXIF tag; values above 4 swap height and width

warnings.filterwarnings("ignore", r"Image size \(\d+ pixels\) exceeds")  # Pillow warns from half of the limit on


class Shape(NamedTuple):
    height: int
    width: int
    frames: int = 1
    fps: float = 0.0


@dataclass(frozen=True)
class Media:
    kind: str  # image or video
    files: tuple[str | bytes, ...]  # paths or contents: one file, or a video's frames
    fps: float | None = None  # of a list of frames, and of nothing else
    folder: str = ""  # that the paths start from
    known_shape: Shape | None = None  # of a video file, which must be read to its end to count the frames

    @property
    def is_video_file(self) -> bool:
        return self.kind == "video" and self.fps is None

    @contextlib.contextmanager
    def open(self, index: int) -> Iterator[Any]:
        file = self.files[index]
        name = f"an embedded {self.kind}" if isinstance(file, bytes) else Path(self.folder, file)
        try:
            with needing("vision"), io.BytesIO(file) if isinstance(file, bytes) else Path(name).open("rb") as stream:
                yield stream
        except BridgeError:
            raise
        except FileNotFoundError:
            raise BadRecord(f"{name} does not exist. Paths start at the data file, or dataset.media_folder.") from None
        except Exception as error:  # the decoders share no base class
            raise BadRecord(f"{name} cannot be read ({error}). Replace it, or remove the record.") from error

    def digest(self) -> str:
        digest = hashlib.sha256()
        for index in range(len(self.files)):
            with self.open(index) as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()[:32]

    def measured(self) -> "Media":
        return replace(self, known_shape=self.shape()) if self.is_video_file else self

    def shape(self) -> Shape:
        """Of the upright picture, without decoding more than a video's first frame."""
        if self.known_shape:
            return self.known_shape
        with self.open(0) as file:
            if self.is_video_file:
                return _video_shape(file)
            from PIL import Image

            image = _open_image(file)
            # PNG's own getexif decodes the image, and TIFF's size is upright already.
            turned = image.format != "TIFF" and Image.Image.getexif(image).get(_ORIENTATION) in (5, 6, 7, 8)
            height, width = image.size if turned else image.size[::-1]
            return Shape(height, width, len(self.files), self.fps or 0.0)

    def suffix(self, index: int) -> str:
        """By which other readers choose a decoder."""
        with self.open(index) as file:
            if self.is_video_file:
                with _open_video(file) as video:
                    return "mp4" if "mp4" in video.format.extensions else min(video.format.extensions, default="video")
            return str(_open_image(file).format).lower()

    def frames(self, indices: Sequence[int]) -> Iterator[Any]:
        """Upright RGB images, one for each of these ascending indices."""
        if self.is_video_file:
            with self.open(0) as file:
                yield from _video_frames(file, indices)
            return
        for index in indices:
            with self.open(index) as file:
                from transformers.image_utils import load_image

                if (image := _open_image(file)).mode[0] in "IF":  # the conversion would clip it to white
                    raise ValueError("it has more than 8 bits a channel")
                yield load_image(image)


def check_pixels(width: int, height: int) -> None:
    require_within(IMAGE_PIXELS, "pixels", width * height)


def _open_image(file: BinaryIO) -> Any:
    from PIL import Image

    try:
        image = Image.open(file)
    except Image.DecompressionBombError:
        raise PastLimit(IMAGE_PIXELS, "pixels") from None
    check_pixels(*image.size)
    return image


@contextlib.contextmanager
def _open_video(file: BinaryIO) -> Iterator[Any]:
    import av

    local = {"protocol_whitelist": "file"}  # a playlist must fetch nothing
    bound: Any = {"max_pixels": str(IMAGE_PIXELS)}  # opening decodes a frame, and a later one may have another size
    with av.open(file, "r", options=bound, container_options=local) as video:
        for stream in video.streams.video[:1]:
            check_pixels(stream.width, stream.height)
            stream.codec_context.options = bound
        yield video


def _upright(frame: Any) -> Any:
    return frame.to_image().rotate(frame.rotation, expand=True)


def _video_shape(file: BinaryIO) -> Shape:
    with _open_video(file) as video:
        first: list[Any] = []
        frames = 0
        for packet in video.demux(video=0):  # WebM's header has no count
            frames += packet.size > 0 and not packet.is_discard
            first = first or packet.decode()
        if not first:
            raise ValueError("it has no frame")
        stream, (width, height) = video.streams.video[0], _upright(first[0]).size
        return Shape(height, width, frames, float(stream.average_rate or stream.guessed_rate))


def _video_frames(file: BinaryIO, indices: Sequence[int]) -> Iterator[Any]:
    repeats = Counter(indices)
    with _open_video(file) as video:
        for index, frame in enumerate(video.decode(video=0)):
            for _ in range(repeats[index]):
                yield _upright(frame)
            if index == indices[-1]:
                return
    raise ValueError(f"it ends before frame {indices[-1] + 1}")
