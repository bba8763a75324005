"""pumice transcribe"""

from __future__ import annotations

from pathlib import Path

import click
import pumice as pu

from ._options import FILE, device_option, target_option, targets_named


@click.command("transcribe")
@click.argument("audio", type=FILE)
@click.option("--model", "-m", default="openai/whisper-tiny", show_default=True, help="A hub name or a folder.")
@click.option("--language", "-l", metavar="CODE", help="Such as en or de. Default: the model detects it.")
@click.option("--tokens", "shows_tokens", is_flag=True, help="Print the token ids in place of the text.")
@click.option(
    "--save", type=click.Path(dir_okay=False, path_type=Path), help="Also write the module to this .pmx file."
)
@click.option("--load", type=FILE, help="Run a module that was saved from the same model, which needs no PyTorch.")
@target_option("What to build for, if --save is to run elsewhere too. Default: the device.", multiple=True)
@device_option
def command(
    audio: Path,
    model: str,
    language: str | None,
    shows_tokens: bool,
    save: Path | None,
    load: Path | None,
    target: tuple[str, ...],
    device: str | None,
) -> None:
    """Turn speech into text with Whisper.

    Everything from the samples to the tokens runs on Vulkan. It prints a line for each 30 seconds of audio.

    \b
    Example:
      pumice transcribe speech.wav --save whisper.pmx
      pumice transcribe lecture.mp3 --load whisper.pmx
    """
    from ..models.transcription import language_token, load_tokenizer, read_audio, transcripts

    if load and (save or target):
        raise click.UsageError("--save and --target are for a module that is built now. Leave them out, or --load.")
    targets = targets_named(target)
    samples, tokenizer = read_audio(audio), load_tokenizer(model)
    spoken = language_token(tokenizer, language)
    with pu.Device(device) as opened:
        whisper = pu.load(load, device=opened) if load else _built(model, opened, targets, save)
        if not isinstance(whisper, pu.LoadedModule):
            raise pu.ArgumentError(f"{load} holds one pipeline. Make a module with pumice transcribe --save.")
        for tokens in transcripts(whisper, samples, spoken, tokenizer.token_to_id("<|endoftext|>")):
            click.echo(" ".join(map(str, tokens)) if shows_tokens else tokenizer.decode(tokens).strip())


def _built(model: str, device: pu.Device, targets: list[pu.Target], save: Path | None) -> pu.LoadedModule:
    from .. import nn

    build_methods = nn.build_methods  # Without PyTorch, this says how to install it.
    from ..models.whisper import Whisper

    network = Whisper.from_pretrained(model)
    program = build_methods(network, network.examples(), target=targets or device.target, name="whisper")
    if save:
        program.save(save)
    return pu.LoadedModule(program, device)
