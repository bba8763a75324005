"""Speech to text with a module that was built from `whisper.Whisper`. Running one needs no PyTorch."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pumice as pu
from numpy.typing import NDArray

SAMPLE_RATE = 16_000
_PAUSE = SAMPLE_RATE // 5  # Long audio is cut in the middle of its quietest stretch of this many samples.


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise pu.UnsupportedError(f"Transcribing needs the package {name}. Run: pip install 'pumice[speech]'") from None


def read_audio(path: Path) -> NDArray[np.float32]:
    """One channel at 16 kHz, from any file that libsndfile reads."""
    soundfile = _library("soundfile")
    try:
        channels, rate = soundfile.read(path, dtype="float32", always_2d=True)
    except soundfile.SoundFileError as problem:
        raise pu.FormatError(f"{problem} Give a WAV, FLAC, Ogg or MP3 file.") from problem
    if not np.isfinite(channels).all():
        raise pu.FormatError(f"{path} has samples that are NaN or infinite. Mend the recording.")
    samples: NDArray[np.float32] = channels.mean(1)
    return samples if rate == SAMPLE_RATE else _library("soxr").resample(samples, rate, SAMPLE_RATE)


def load_tokenizer(model: str) -> Any:
    """`model` is a folder, or a name on the Hugging Face hub."""
    path = Path(model, "tokenizer.json")
    try:
        found = path if Path(model).is_dir() else _library("huggingface_hub").hf_hub_download(model, path.name)
        return _library("tokenizers").Tokenizer.from_str(Path(found).read_text("utf-8"))
    except (OSError, ValueError) as problem:
        raise pu.FormatError(f"The tokenizer of {model} can't be loaded: {problem}") from problem


def language_token(tokenizer: Any, language: str | None) -> int:
    """The token for a code such as "de", or -1 if the model is to detect the language."""
    if language is None:
        return -1
    token, after = tokenizer.token_to_id(f"<|{language}|>"), tokenizer.token_to_id("<|startoftranscript|>")
    if token is None or not after < token < tokenizer.token_to_id("<|translate|>"):
        raise pu.ArgumentError(f"Whisper knows no language {language!r}. Give a code such as en, de or ja.")
    return int(token)


def windows(samples: NDArray[np.float32], length: int) -> Iterator[NDArray[np.float32]]:
    """Pieces of `length` samples, padded with silence. Each but the last ends at a pause in its last sixth."""
    while len(samples):
        end = len(samples)
        if end > length:
            start = length - length // 6
            energy = np.cumsum(samples[start:length].astype(np.float64) ** 2)
            pause = min(_PAUSE, len(energy) // 2)
            end = start + int(np.argmin(energy[pause:] - energy[:-pause])) + pause // 2
        yield np.pad(samples[:end], (0, length - end))
        samples = samples[end:]


def transcripts(
    whisper: pu.LoadedModule, samples: NDArray[np.float32], language: int, last_token: int
) -> Iterator[list[int]]:
    """The tokens of each window of the audio."""
    if set(whisper) != {"listen", "step"}:
        raise pu.ArgumentError(f"{whisper.program.name} is no Whisper module. Make one with pumice transcribe --save.")
    program = whisper["listen"].program
    (extent,) = program.inputs[0].shape  # type: ignore[union-attr]
    for window in windows(samples, program.values[extent].operands[0]):
        whisper["listen"](window, np.array([language], np.int32))
        tokens: list[int] = []
        while tokens[-1:] != [last_token]:
            tokens.append(int(np.asarray(whisper["step"]())[0]))
        yield tokens
