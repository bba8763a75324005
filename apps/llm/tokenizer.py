"""Text to tokens and back, and chat templates. The `tokenizers` and `jinja2` packages do the work."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import pumice as pu
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

Messages = Sequence[Mapping[str, Any]]

_UNKNOWN, _CONTROL, _USER_DEFINED = 2, 3, 4  # These are among GGUF's types of token.
_UNFINISHED = "\N{REPLACEMENT CHARACTER}"  # Decoding gives this for the first bytes of a character.
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN = rf"[^\r\n\p{{L}}\p{{N}}]?(?:{_UPPER}*{_LOWER}+|{_UPPER}+{_LOWER}*)|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|"
# A GGUF file only names the patterns by which its text is cut into words.
_LLAMA3_NAMES, _QWEN2_NAMES = ("llama-bpe", "llama3", "llama-v3"), ("qwen2", "deepseek-r1-qwen")
_WORD_PATTERNS = {
    "gpt-2": [_GPT2],
    "smollm": [r"\p{N}", _GPT2],
    "tekken": [_TEKKEN + _SPACES],
    **dict.fromkeys(_LLAMA3_NAMES, (_WORDS % r"\p{N}{1,3}",)),
    **dict.fromkeys(_QWEN2_NAMES, (_WORDS % r"\p{N}",)),
}


@dataclass
class TextCodec:
    tokenizer: Tokenizer
    chat_template: str | None
    special_tokens: dict[str, str]  # Those that a template may use, such as bos_token.

    def encode(self, prompt: str | Messages) -> list[int]:
        """A conversation is followed by the start of the assistant's reply."""
        text = prompt if isinstance(prompt, str) else self._render(prompt)
        # Python reads a terminal's invalid bytes as lone surrogates, which the tokenizer would refuse.
        text = text.encode(errors="replace").decode()
        ids: list[int] = self.tokenizer.encode(text, add_special_tokens=isinstance(prompt, str)).ids
        return ids

    def stream(self, tokens: Iterable[int]) -> Iterator[str]:
        """The text of tokens that continue a prompt. A character that takes several tokens waits for its last.

        The `tokenizers` package's own stream raises an error if a model samples bytes that aren't valid UTF-8.
        """
        # Some decoders drop the space at the start of a text, so a letter is put first, and then taken off.
        letter = self.tokenizer.encode("e", add_special_tokens=False).ids
        skipped, waiting, text = len(self.tokenizer.decode(letter)), [], ""
        for token in tokens:
            waiting.append(token)
            text = self.tokenizer.decode(letter + waiting)[skipped:]
            if text and not text.endswith(_UNFINISHED):
                yield text
                waiting, text = [], ""
        if finished := text.rstrip(_UNFINISHED):
            yield finished

    def _render(self, messages: Messages) -> str:
        is_list = isinstance(messages, list | tuple) and len(messages) > 0
        if not is_list or not all(isinstance(each, Mapping) and {"role", "content"} <= set(each) for each in messages):
            raise pu.ArgumentError(
                f'The prompt is {messages!r:.60}. Give a string, or a list of {{"role": ..., "content": ...}}.'
            )
        try:
            return self._template.render(messages=messages, add_generation_prompt=True, **self.special_tokens)
        except (jinja2.TemplateError, TypeError) as error:
            raise pu.ArgumentError(f"The model's chat template fails on this conversation: {error}") from error

    @cached_property
    def _template(self) -> jinja2.Template:
        if not self.chat_template:
            raise pu.UnsupportedError("The model has no chat template. Use an instruction model, or a plain prompt.")
        # A template comes with a downloaded file, so it runs in a sandbox. The rest is what transformers offers it.
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        functions = {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
        return sandbox.from_string(self.chat_template, functions)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def no_tokenizer(name: str, reason: str = "has no tokenizer") -> NoReturn:
    raise pu.UnsupportedError(f"{name} {reason}. Use a model that has one, or give token ids to generate_tokens.")


def folder_codec(folder: Path, config: dict[str, Any]) -> TextCodec:
    if not (path := folder / "tokenizer.json").is_file():
        no_tokenizer(str(folder), "has no tokenizer.json")
    try:
        tokenizer = Tokenizer.from_buffer(path.read_bytes())
    except ValueError as error:
        raise pu.FormatError(f"{path} is cut short or damaged: {error}. Download it again.") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    template = config.get("chat_template")
    if (path := folder / "chat_template.jinja").is_file():
        template = path.read_text(encoding="utf-8-sig")
    elif isinstance(template, list):
        template = {each["name"]: each["template"] for each in template}.get("default")
    special = {key: value for key, value in config.items() if key.endswith("_token") and isinstance(value, str | dict)}
    texts = {key: value if isinstance(value, str) else value["content"] for key, value in special.items()}
    return TextCodec(tokenizer, template, texts)


def gguf_codec(name: str, metadata: dict[str, Any]) -> TextCodec:
    keys = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    kind, tokens, words = keys.get("model"), keys.get("tokens"), keys.get("pre")
    if not tokens:
        no_tokenizer(name)
    if kind == "llama":
        tokenizer = _sentencepiece(tokens, keys.get("scores", [0] * len(tokens)), keys.get("add_space_prefix", True))
    elif kind == "gpt2" and words in _WORD_PATTERNS:
        tokenizer = _byte_level(tokens, keys.get("merges", ()), words)
    else:
        raise pu.UnsupportedError(
            f"{name} has the tokenizer {kind!r}, with the words of {words!r}. Pumice has SentencePiece, and byte pairs "
            f"with the words of {', '.join(_WORD_PATTERNS)}. Give token ids to generate_tokens."
        )
    typed = zip(tokens, keys.get("token_type", ()))
    whole = [(token, type) for token, type in typed if type in (_UNKNOWN, _CONTROL, _USER_DEFINED)]
    tokenizer.add_tokens([AddedToken(token, special=type != _USER_DEFINED, normalized=False) for token, type in whole])
    ids = {
        role: keys[f"{role}_token_id"]
        for role in ("bos", "eos")
        if keys.get(f"{role}_token_id", -1) in range(len(tokens))
    }
    if "bos" in ids and keys.get("add_bos_token", kind == "llama" or words in (*_LLAMA3_NAMES, "tekken")):
        first = {"id": "first", "ids": [ids["bos"]], "tokens": [tokens[ids["bos"]]]}
        tokenizer.post_processor = processors.TemplateProcessing("first $A", special_tokens=[first])
    special = {f"{role}_token": tokens[id] for role, id in ids.items()}
    return TextCodec(tokenizer, metadata.get("tokenizer.chat_template"), special)


def _byte_level(tokens: list[str], merges: Iterable[str], words: str) -> Tokenizer:
    pairs = [merge.partition(" ")[::2] for merge in merges]
    vocabulary = {token: id for id, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, pairs, ignore_merges=words in (*_LLAMA3_NAMES, "tekken")))
    if words in _QWEN2_NAMES:
        tokenizer.normalizer = normalizers.NFC()
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in _WORD_PATTERNS[words]]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence([*cuts, as_bytes]), decoders.ByteLevel()
    return tokenizer


def _sentencepiece(tokens: list[str], scores: list[float], adds_space: bool) -> Tokenizer:
    """SentencePiece joins the two neighbours that make the best-scored token. These are those joins, in that order."""
    vocabulary = {token: id for id, token in enumerate(tokens)}
    ranked = [token for _, token in sorted(zip(scores, tokens), key=lambda scored: -scored[0])]
    cuts = ((token[:at], token[at:]) for token in ranked for at in range(1, len(token)))
    pairs = [(left, right) for left, right in cuts if left in vocabulary and right in vocabulary]
    tokenizer = Tokenizer(models.BPE(vocabulary, pairs, byte_fallback=True))
    marks = [normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), *marks] if adds_space else marks)
    unmarks = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*unmarks, decoders.Strip(" ", left=1)] if adds_space else unmarks)
    return tokenizer
