"""What `pumice generate` and `pumice chat` share."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import click
import pumice as pu

from ._options import F, device_option

if TYPE_CHECKING:
    from ..llm import LanguageModel

_OPTIONS = (
    click.option("--system", metavar="TEXT", help="A system message to start the conversation."),
    click.option("--max-tokens", "-n", default=1024, show_default=True, help="The most tokens in a reply."),
    click.option("--temperature", default=0.0, help="How freely to sample. Default: 0, for the likeliest token."),
    click.option("--top-k", default=0, help="Sample among this many of the likeliest tokens. Default: all."),
    click.option("--top-p", default=1.0, help="Sample among the likeliest tokens that hold this share. Default: 1."),
    click.option("--seed", default=0, show_default=True, help="The same seed gives the same samples."),
    click.option("--context", "-c", type=int, help="How many tokens the cache holds. Default: up to 4096."),
    click.option(
        "--quantize", "-q", type=click.Choice(["q8_0", "q4_0"], case_sensitive=False), help="Quantise float weights."
    ),
    click.option("--activations", metavar="TYPE", help="f32, f16 or int8. Default: f16 on a GPU, and f32 on a CPU."),
    device_option,
)


def generation_options(command: F) -> F:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def open_model(
    source: str, quantize: str | None, context: int | None, device: str | None, activations: str | None
) -> LanguageModel:
    """Checks the model. It is loaded when it first generates, which is after its prompt is checked."""
    from ..llm import LanguageModel
    from ..llm.loading import read_checkpoint

    return LanguageModel(read_checkpoint(source), quantize, context, pu.get_device(device), activations)


def conversation_start(system: str | None) -> list[dict[str, str]]:
    return [] if system is None else [{"role": "system", "content": system}]


def print_reply(model: LanguageModel, pieces: Iterable[str]) -> tuple[str, bool]:
    """Prints text as it comes, and then the speed. Returns the text, and whether Ctrl-C stopped it."""
    reply, was_stopped, earlier = "", False, model.statistics
    try:
        for piece in pieces:
            reply += piece
            click.echo(piece, nl=False)
    except KeyboardInterrupt:
        was_stopped = True
    click.echo()
    statistics, notes = model.statistics, []
    if statistics is not earlier and statistics.prompt_seconds:
        notes.append(f"prompt: {_rate(statistics.prompt_tokens, statistics.prompt_tokens, statistics.prompt_seconds)}")
        if statistics.new_tokens > 1:  # The first one's time is the prompt's.
            notes.append(f"reply: {_rate(statistics.new_tokens, statistics.new_tokens - 1, statistics.decode_seconds)}")
    if was_stopped:
        notes.append("stopped")
    elif statistics.ended_by != "stop":
        notes.append("cut off by --max-tokens" if statistics.ended_by == "max_tokens" else "cut off by --context")
    click.secho(f"[{'; '.join(notes)}]", err=True, dim=True)
    return reply, was_stopped


def _rate(tokens: int, timed: int, seconds: float) -> str:
    return f"{tokens:,} token{'' if tokens == 1 else 's'}, {timed / seconds:,.1f} a second"
