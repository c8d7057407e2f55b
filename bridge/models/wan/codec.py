"""Between pixels and latents, and from text to its embedding, through a pipeline's own VAE and text encoder."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from bridge.errors import BridgeError, needing
from bridge.models.pipeline import TEXT_LENGTH
from bridge.runtime.device import current_device


class Codec:
    """Loads each part when it is first used. `locate` gives the folder of "vae", "text_encoder" or "tokenizer"."""

    def __init__(self, locate: Callable[[str], Path]) -> None:
        self.locate = locate

    @property
    def stride(self) -> tuple[int, int, int]:
        """The frames, rows and columns of pixels in one cell of a latent. The first frame has a cell of its own."""
        config = self._vae.config
        return config.scale_factor_temporal, config.scale_factor_spatial, config.scale_factor_spatial

    @torch.no_grad()
    def encode_texts(self, texts: Sequence[str]) -> list[torch.Tensor]:
        """Each as float32 [length, width] on the CPU, without padding."""
        with _quietly():
            from diffusers.pipelines.wan.pipeline_wan import prompt_clean
        embeddings = []
        for text in texts:  # one by one, so that none is rounded differently for its neighbours
            ids = self._tokenizer(prompt_clean(text), truncation=True, max_length=TEXT_LENGTH, return_tensors="pt")
            output = self._text_encoder(ids.input_ids.to(current_device()))
            embeddings.append(output.last_hidden_state[0].float().cpu())
        return embeddings

    @torch.no_grad()
    def encode_video(self, frames: Any) -> torch.Tensor:
        """From uint8 [frames, height, width, 3] to the raw latent's mean, [channels, frames, height, width]."""
        pixels = torch.as_tensor(frames).to(current_device()).permute(3, 0, 1, 2) / 127.5 - 1
        return self._vae.encode(pixels[None]).latent_dist.mode()[0].cpu()

    @torch.no_grad()
    def decode(self, latent: torch.Tensor) -> torch.Tensor:
        """From a raw latent to uint8 [frames, height, width, 3] on the CPU."""
        pixels = self._vae.decode(latent[None].to(current_device(), torch.float32)).sample[0]
        return ((pixels + 1) * 127.5).round().clamp(0, 255).to(torch.uint8).permute(1, 2, 3, 0).contiguous().cpu()

    def release(self) -> None:
        """Frees the loaded parts. They are loaded again when needed."""
        for part in ("_vae", "_text_encoder", "_tokenizer"):
            vars(self).pop(part, None)
        if current_device().type == "cuda":
            torch.cuda.empty_cache()

    @functools.cached_property
    def _vae(self) -> Any:
        with self._loading("vae") as folder:
            from diffusers import AutoencoderKLWan

            return _load_whole(AutoencoderKLWan, folder, torch_dtype=torch.float32)

    @functools.cached_property
    def _text_encoder(self) -> Any:
        with self._loading("text_encoder") as folder:
            from transformers import UMT5EncoderModel

            dtype = torch.bfloat16 if current_device().type == "cuda" else torch.float32
            return _load_whole(UMT5EncoderModel, folder, dtype=dtype)

    @functools.cached_property
    def _tokenizer(self) -> Any:
        with self._loading("tokenizer") as folder:
            from transformers import AutoTokenizer

            return AutoTokenizer.from_pretrained(folder, local_files_only=True)

    @contextlib.contextmanager
    def _loading(self, part: str) -> Iterator[Path]:
        folder = self.locate(part)
        with _quietly(), torch.random.fork_rng(devices=[]):  # a run must go on as if nothing had been loaded
            try:
                yield folder
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # the libraries and safetensors share no base class
                raise BridgeError(
                    f"The pipeline's {part} cannot be loaded from {folder}: {error}\nRestore that folder."
                ) from error


def _load_whole(kind: Any, folder: Path, **options: Any) -> Any:
    model, report = kind.from_pretrained(folder, local_files_only=True, output_loading_info=True, **options)
    if missing := sorted(report["missing_keys"]):  # they would be random, and the warning is silenced
        raise ValueError(f"it lacks {len(missing)} weights, such as {missing[0]}.")
    return model.to(current_device()).eval()


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    with needing("video"):
        import diffusers
        import ftfy  # noqa: F401 (without it, diffusers silently cleans text in another way)
    import transformers

    with contextlib.ExitStack() as restore:
        for logging in (diffusers.utils.logging, transformers.utils.logging):
            restore.callback(logging.set_verbosity, logging.get_verbosity())
            logging.set_verbosity_error()
            if logging.is_progress_bar_enabled():
                restore.callback(logging.enable_progress_bar)
                logging.disable_progress_bar()
        yield
