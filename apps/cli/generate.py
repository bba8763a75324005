"""pumice generate"""

from __future__ import annotations

import sys
from typing import Any

import click

from ._generation import conversation_start, generation_options, open_model, print_reply


@click.command("generate")
@click.argument("model")
@click.argument("prompt")
@click.option("--raw", is_flag=True, help="Continue the prompt as it is, without the model's chat template.")
@generation_options
def command(
    model: str, prompt: str, raw: bool, system: str | None, quantize: str | None, context: int | None,
    device: str | None, activations: str | None, **sampling: Any,
) -> None:  # fmt: skip
    """Answer or continue a prompt with a language model.

    MODEL is a GGUF file, a Hugging Face folder, or a name on the hub. A model with a chat template answers PROMPT, and
    any other continues it. A PROMPT of - is read from standard input.

    \b
    Example:
      pumice generate HuggingFaceTB/SmolLM2-135M-Instruct "What is pumice?"
      pumice generate model.gguf --raw "Once upon a time" --temperature 0.8 --top-p 0.9
    """
    if raw and system is not None:
        raise click.UsageError("--system needs the chat template, which --raw leaves out. Remove either.")
    if prompt == "-":
        prompt = sys.stdin.buffer.read().decode("utf-8-sig", "replace")
    opened = open_model(model, quantize, context, device, activations)
    is_conversation = system is not None or (opened.has_chat_template and not raw)
    messages = [*conversation_start(system), {"role": "user", "content": prompt}]
    _, was_stopped = print_reply(opened, opened.generate(messages if is_conversation else prompt, **sampling))
    if was_stopped:
        raise click.Abort
