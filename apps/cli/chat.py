"""pumice chat"""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import click
import pumice as pu

from ._generation import conversation_start, generation_options, open_model, print_reply


@click.command("chat")
@click.argument("model")
@generation_options
def command(
    model: str, system: str | None, quantize: str | None, context: int | None, device: str | None,
    activations: str | None, **sampling: Any,
) -> None:  # fmt: skip
    """Talk with a language model.

    MODEL is a GGUF file, a Hugging Face folder, or a name on the hub. Ctrl-C stops a reply, /clear starts a new
    conversation, and /exit or Ctrl-D leaves.

    \b
    Example:
      pumice chat HuggingFaceTB/SmolLM2-135M-Instruct
      pumice chat model.gguf --system "Answer in French." --temperature 0.7 --context 16384
    """
    with suppress(ImportError):
        import readline  # noqa: F401  # Importing it lets `input` edit lines, and recall earlier ones.

    opened, messages = open_model(model, quantize, context, device, activations), conversation_start(system)
    # Generating nothing checks the template and the options, and then loads the model.
    nothing: dict[str, Any] = sampling | {"max_tokens": min(sampling["max_tokens"], 0)}
    list(opened.generate([*messages, {"role": "user", "content": ""}], **nothing))
    click.secho("Ctrl-C stops a reply, /clear starts again, and /exit or Ctrl-D leaves.", err=True, dim=True)
    while (line := _read_line()) != "/exit":
        if line == "/clear":
            messages = conversation_start(system)
        elif line:
            asked = [*messages, {"role": "user", "content": line}]
            try:
                pieces = opened.generate(asked, **sampling)
            except pu.ArgumentError as error:
                click.echo(f"{error} /clear starts a new conversation.", err=True)
                continue
            messages = [*asked, {"role": "assistant", "content": print_reply(opened, pieces)[0]}]


def _read_line() -> str:
    try:
        return input("> ").strip()
    except KeyboardInterrupt:  # As in a shell, it only drops what was typed.
        click.echo()
        return ""
    except EOFError:
        click.echo()
        return "/exit"
