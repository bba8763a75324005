"""Sampling, stopping, streaming and conversations, on a small random Llama."""

import runpy
from pathlib import Path

import numpy as np
import pumice as pu
import pytest
import torch
import transformers
from click.testing import CliRunner
from llm.tiny_models import random_tokens, reference_logits, tiny_model, tiny_tokenizer
from pumice.apps.cli import main
from pumice.apps.llm import LanguageModel
from pumice.apps.llm.sampling import SMALL_K, top_small_k

PROMPT = random_tokens(12)


def generated(model, tokens=PROMPT, **options):
    return list(model.generate_tokens(tokens, **{"max_tokens": 10, "stop_tokens": ()} | options))


@pytest.mark.parametrize(
    ("k", "p"), [(1, 1), (7, 1), (299, 1), (0, 0), (0, 0.3), (0, 0.99), (40, 0.8), (5, 0), (99, 0.8)]
)
def test_top_k_and_top_p_keep_the_tokens_that_transformers_keeps(tiny, k, p):
    logits = np.random.default_rng(k).normal(0, 3, tiny.vocabulary).astype(np.float32)
    tiny._entries.state["logits"], expected = logits, torch.tensor(logits[None] / 1.5)
    tiny._truncate(k, p, 1.5)
    if k:
        expected = transformers.TopKLogitsWarper(k)(None, expected)
    if p < 1:
        expected = transformers.TopPLogitsWarper(p)(None, expected)
    np.testing.assert_array_equal(tiny._entries.state["logits"].numpy(), np.where(expected[0].isinf(), -np.inf, logits))


@pytest.mark.slow
@pytest.mark.parametrize("arrange", [np.array, np.sort, np.round])
def test_a_small_top_k_of_a_real_vocabulary(arrange, device):
    """Sorting puts the likeliest tokens in few chunks, the last of which is partial. Rounding makes ties."""
    logits = arrange(np.random.default_rng(0).normal(0, 3, 151_669).astype(np.float32))
    truncate = pu.compile(top_small_k(pu.State("logits", pu.f32, logits.shape)), device=device)
    for k in (1, 20, SMALL_K):
        truncate.state["logits"] = logits
        truncate(k, 1, 0.7)
        expected = np.where(logits >= np.sort(logits)[-k], logits, -np.inf)
        np.testing.assert_array_equal(truncate.state["logits"].numpy(), expected)


def test_samples_follow_the_softmax(tiny):
    logits = np.full(tiny.vocabulary, -np.inf, np.float32)
    logits[[3, 150, 299]] = 0.5 * np.log([0.6, 0.3, 0.1])
    tiny._entries.state["logits"] = logits
    counts = np.bincount([tiny._entries["sample"](0.5, 7, step)[0] for step in range(600)], minlength=300)
    assert counts[[3, 150, 299]].sum() == 600
    np.testing.assert_allclose(counts[[3, 150, 299]] / 600, [0.6, 0.3, 0.1], atol=0.06)


def test_a_seed_repeats_and_sampled_tokens_are_among_the_top_k(tiny):
    tokens = generated(tiny, temperature=2, top_k=3, seed=1)
    assert tokens == generated(tiny, temperature=2, top_k=3, seed=1) != generated(tiny, temperature=2, top_k=3, seed=2)
    logits = reference_logits(tiny_model("llama"), PROMPT + tokens[:-1])[-10:]
    assert (logits[range(10), tokens] >= np.sort(logits)[:, -3] - 0.02).all()
    assert generated(tiny, temperature=2, top_p=1e-3) == generated(tiny)


def test_a_generation_says_why_it_ended(tiny):
    tokens = generated(tiny)
    assert (len(tokens), tiny.statistics.ended_by) == (10, "max_tokens")
    assert generated(tiny, stop_tokens=[tokens[4]]) == tokens[: tokens.index(tokens[4])]
    assert tiny.statistics.ended_by == "stop"
    assert (len(generated(tiny, random_tokens(597))), tiny.statistics.ended_by) == (3, "context")
    assert generated(tiny, max_tokens=0) == []
    assert tiny.stop_tokens == {1}


@pytest.mark.parametrize("read", [1, 4, 10])
def test_a_kept_cache_computes_only_what_is_new(tiny, read):
    tokens = [token for token, _ in zip(tiny.generate_tokens(PROMPT, max_tokens=10, stop_tokens=()), range(read))]
    longer = [*PROMPT, *tokens, 5, 6]
    continued = generated(tiny, longer, keep_cache=True)
    assert tiny.statistics.prompt_tokens <= 3
    assert continued == generated(tiny, longer)
    changed = [*PROMPT[:5], 9, *PROMPT[6:]]
    continued = generated(tiny, changed, keep_cache=True)
    assert tiny.statistics.prompt_tokens == 7
    assert continued == generated(tiny, changed)


def test_a_generation_that_lost_its_cache_raises(tiny):
    paused = tiny.generate_tokens(PROMPT, max_tokens=5)
    next(paused)
    tiny.logits([1, 2])
    with pytest.raises(pu.ArgumentError, match="only one cache"):
        next(paused)


def test_a_conversation_uses_the_template_and_keeps_its_cache(tiny):
    messages = [{"role": "user", "content": "the fox"}]
    tokens = tiny_tokenizer().encode("<s>user: the fox<|im_end|>assistant: ").ids
    assert tiny.encode(messages) == tokens
    expected = tiny_tokenizer().decode(list(tiny.generate_tokens(tokens, max_tokens=12)))
    assert "".join(tiny.generate(messages, max_tokens=12)) == expected.rstrip("�")
    messages += [{"role": "assistant", "content": "dogs"}, {"role": "user", "content": "why"}]
    list(tiny.generate(messages, max_tokens=1))
    assert tiny.statistics.prompt_tokens <= len(tiny.encode(messages)) - len(tokens[:-1])  # A space joins "dogs".


@pytest.mark.parametrize(
    ("tokens", "options", "message"),
    [
        ([], {}, "no tokens"),
        ([300], {}, "no token 300"),
        ([-1], {}, "no token -1"),
        ([[1, 2]], {}, "flat list"),
        ("text", {}, "flat list"),
        ([1] * 600, {}, "has 600 tokens, but a context of 600 has room for 599.*trained for 2,048"),
        ([1], {"temperature": -1}, "temperature is -1"),
        ([1], {"temperature": float("nan")}, "temperature is nan"),
        ([1], {"top_p": 1.5}, "from 0 to 1"),
        ([1], {"top_k": 0.5}, "an integer"),
        ([1], {"max_tokens": -1}, "max_tokens is -1"),
    ],
)
def test_a_bad_request_is_refused_at_the_call(tiny, tokens, options, message):
    with pytest.raises(pu.ArgumentError, match=message):
        tiny.generate_tokens(tokens, **options)


@pytest.fixture
def run_command(tiny, tiny_file, monkeypatch):
    """The commands get the model that is already loaded."""
    for name in ("generate", "chat"):
        monkeypatch.setattr(f"pumice.apps.cli.{name}.open_model", lambda *_: tiny)
    return lambda name, *words, typed=None: CliRunner().invoke(main, [name, str(tiny_file), *words], input=typed)


def test_generate_prints_the_text_and_then_the_speed(tiny, run_command):
    result = run_command("generate", "-", "--raw", "-n", "9", typed="\ufeffthe fox")
    assert result.stdout == "".join(tiny.generate("the fox", max_tokens=9)) + "\n"
    assert "reply: 9 tokens" in result.stderr and "a second" in result.stderr and "--max-tokens" in result.stderr
    conversation = [{"role": "user", "content": "the fox"}]
    assert (
        run_command("generate", "the fox", "-n", "9").stdout
        == "".join(tiny.generate(conversation, max_tokens=9)) + "\n"
    )


def test_a_chat_survives_ctrl_c_and_a_message_that_is_too_long(run_command, monkeypatch):
    asked, generate = [], LanguageModel.generate

    def interrupted_once(self, messages, **options):
        pieces = generate(self, messages, **options)
        asked.append([each["content"] for each in messages if each["role"] == "user"])
        return interrupted(pieces) if messages[-1]["content"] == "first" else pieces

    def interrupted(pieces):
        yield next(pieces)
        raise KeyboardInterrupt

    monkeypatch.setattr(LanguageModel, "generate", interrupted_once)
    result = run_command("chat", "-n", "9", typed=f"first\n{'#' * 700}\n\nsecond\n/clear\nthird\n")
    assert result.exit_code == 0
    assert asked[1:] == [["first"], ["first", "second"], ["third"]]
    assert "stopped" in result.stderr and "has room for 599" in result.stderr


def test_the_example_gives_the_perplexity_of_transformers(tiny):
    perplexity = runpy.run_path(Path(__file__).parents[2] / "examples" / "perplexity.py")["perplexity"]
    tokens = torch.tensor([random_tokens(tiny.context)])
    labels = tokens.masked_fill(torch.arange(tiny.context) <= tiny.context // 2, -100)
    expected = tiny_model("llama")(tokens, labels=labels).loss.exp().item()
    assert perplexity(tiny, [*tokens[0].tolist(), 1, 2], chunks=5) == pytest.approx(expected, rel=1e-3)
