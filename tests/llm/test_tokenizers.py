"""Tokenizers rebuilt from GGUF metadata, streamed text, and chat templates."""

import itertools

import pumice as pu
import pytest
from llm.tiny_models import tiny_tokenizer
from pumice.apps.llm.gguf_files import read_gguf
from pumice.apps.llm.tokenizer import TextCodec, gguf_codec

TEXTS = ["the quick fox's 12345", "  spaces \n\n and\ttabs ", "naïve 日本語 🦙👩‍🔬", "<s>user<|im_end|>then"]
PIECES = ["▁t", "he", "▁the", "er", "▁▁", "th", "her", "ther", "▁other", "▁o", *"▁theor"]


def sentencepiece(**keys):
    tokens = ["<unk>", "<s>", "</s>", *[f"<0x{byte:02X}>" for byte in range(256)], *PIECES]
    keys |= {"model": "llama", "tokens": tokens, "scores": [-float(id) for id in range(len(tokens))], "bos_token_id": 1}
    keys["token_type"] = [2, 3, 3] + [6] * 256 + [1] * len(PIECES)
    return tokens, gguf_codec("test", {f"tokenizer.ggml.{key}": value for key, value in keys.items()})


def by_best_joins(text):
    """SentencePiece's algorithm, as its paper gives it."""
    symbols = list(text.replace(" ", "▁"))
    while joins := [
        (PIECES.index(a + b), at) for at, (a, b) in enumerate(itertools.pairwise(symbols)) if a + b in PIECES
    ]:
        rank, at = min(joins)
        symbols[at : at + 2] = [PIECES[rank]]
    return [
        part for each in symbols for part in ([each] if each in PIECES else [f"<0x{b:02X}>" for b in each.encode()])
    ]


@pytest.mark.parametrize("text", TEXTS)
def test_byte_pairs_give_the_original_tokenizers_ids(tiny_file, text):
    assert read_gguf(tiny_file).read_tokenizer().encode(text) == tiny_tokenizer().encode(text).ids


@pytest.mark.parametrize("text", ["the other", "there  her tether", "thé 🦙"])
def test_sentencepiece_joins_the_best_pair_first(text):
    tokens, codec = sentencepiece()
    assert [tokens[id] for id in codec.encode(text)] == ["<s>", *by_best_joins(" " + text)]
    tokens, codec = sentencepiece(add_space_prefix=False, add_bos_token=False)
    assert [tokens[id] for id in codec.encode(text)] == by_best_joins(text)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("llama-bpe", ["I", "'M", " ", "123", "45", " McCoy", "!\n"]),
        ("qwen2", ["I", "'M", " ", *"12345", " McCoy", "!\n"]),
        ("smollm", ["I", "'", "M", " ", *"12345", " McCoy", "!", "\n"]),
        ("tekken", ["I", "'M", " ", *"12345", " Mc", "Coy", "!\n"]),
    ],
)
def test_each_family_cuts_its_own_words(words, expected):
    codec = gguf_codec(
        "test", {"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": words, "tokenizer.ggml.tokens": ["a"]}
    )
    text = "".join(expected)
    assert [text[slice(*span)] for _, span in codec.tokenizer.pre_tokenizer.pre_tokenize_str(text)] == expected


def test_streamed_text_never_splits_a_character(tiny_file):
    text = " the " + TEXTS[2]
    for codec, written in ((read_gguf(tiny_file).read_tokenizer(), text), (sentencepiece()[1], text[1:])):
        tokens = codec.encode(written)
        assert codec.tokenizer.decode(tokens) == written
        pieces = list(codec.stream(tokens))
        assert "".join(pieces) == text and "🦙" in pieces
        assert "".join(codec.stream(tokens[:-1])) == text[:-1]


def test_bytes_that_are_not_utf8_do_not_end_a_stream():
    tokens, codec = sentencepiece()
    sampled = map(tokens.index, ["<0xC3>", "<0xA9>", "<0xA9>", "▁the", "</s>"])
    assert list(codec.stream(sampled)) == ["é", "� the"]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "no chat template"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{% for %}", "template fails"),
        ("{{ messages.append(1) }}", "unsafe"),
    ],
)
def test_a_template_that_fails_says_why(template, message):
    with pytest.raises(pu.PumiceError, match=message):
        TextCodec(tiny_tokenizer(), template, {}).encode([{"role": "user", "content": "hi"}])


@pytest.mark.parametrize("prompt", [[], [1, 2], [{"role": "user"}], None])
def test_a_prompt_must_be_text_or_messages(prompt):
    with pytest.raises(pu.ArgumentError, match="Give a string"):
        TextCodec(tiny_tokenizer(), "", {}).encode(prompt)
