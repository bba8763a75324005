"""Whisper as two methods over state on the device, from audio samples to the tokens of a greedy transcript.

    listen(samples, language)    computes the spectrogram, runs the encoder, and starts a transcript
    step()                       gives its next token

The layers and weights are those of `transformers`. Its own decoding loop is Python, so a step of it is restated here.
"""

from __future__ import annotations

from typing import Any

import pumice as pu
import torch
from torch.nn import functional

from .zoo import transformers

_CHOSEN = -1  # in place of a token that the model chooses for itself
_LANGUAGE, _FIRST_WORD, _LATER_WORD = range(3)  # the kinds of position, which differ in the tokens that they allow


class _DecoderLayer(torch.nn.Module):
    """A layer, with the keys and values of the transcript so far and of the audio."""

    keys: torch.Tensor
    values: torch.Tensor
    audio_keys: torch.Tensor
    audio_values: torch.Tensor

    def __init__(self, layer: Any, config: Any) -> None:
        super().__init__()
        self.layer, self.heads = layer, config.decoder_attention_heads
        for prefix, length in ("", config.max_target_positions), ("audio_", config.max_source_positions):
            for name in "keys", "values":
                self.register_buffer(prefix + name, torch.zeros(self.heads, length, config.d_model // self.heads))

    def _by_head(self, rows: torch.Tensor) -> torch.Tensor:
        return rows.view(len(rows), self.heads, -1).transpose(0, 1)

    def _attend(self, attention: Any, x: torch.Tensor, *keys_values_and_mask: Any) -> Any:
        heads = functional.scaled_dot_product_attention(self._by_head(attention.q_proj(x)), *keys_values_and_mask)
        return attention.out_proj(heads.transpose(0, 1).flatten(1))

    def listen(self, audio: torch.Tensor) -> None:
        self.audio_keys.copy_(self._by_head(self.layer.encoder_attn.k_proj(audio)))
        self.audio_values.copy_(self._by_head(self.layer.encoder_attn.v_proj(audio)))

    def forward(self, x: torch.Tensor, position: torch.Tensor, is_written: torch.Tensor) -> Any:
        layer, normed = self.layer, self.layer.self_attn_layer_norm(x)
        self.keys.index_copy_(1, position, self._by_head(layer.self_attn.k_proj(normed)))
        self.values.index_copy_(1, position, self._by_head(layer.self_attn.v_proj(normed)))
        x = x + self._attend(layer.self_attn, normed, self.keys, self.values, is_written)
        x = x + self._attend(layer.encoder_attn, layer.encoder_attn_layer_norm(x), self.audio_keys, self.audio_values)
        return x + layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(x))))


class Whisper(torch.nn.Module):
    window: torch.Tensor
    mel_filters: torch.Tensor
    allowed: torch.Tensor
    kinds: torch.Tensor
    forced: torch.Tensor
    token: torch.Tensor
    position: torch.Tensor
    spoken: torch.Tensor
    layers: Any

    def __init__(self, network: Any, features: Any) -> None:
        """`network` is a WhisperForConditionalGeneration, and `features` is its WhisperFeatureExtractor."""
        super().__init__()
        config, rules = network.config, network.generation_config
        self.network, self.hop, self.sample_count = network, features.hop_length, features.n_samples
        self.layers = torch.nn.ModuleList(_DecoderLayer(layer, config) for layer in network.model.decoder.layers)
        self.register_buffer("window", torch.hann_window(features.n_fft))
        self.register_buffer("mel_filters", torch.from_numpy(features.mel_filters.T).float())

        self.start, self.is_multilingual = rules.decoder_start_token_id, getattr(rules, "is_multilingual", False)
        prompt = [_CHOSEN, rules.task_to_id["transcribe"]] if self.is_multilingual else []
        prompt.append(rules.no_timestamps_token_id)
        words = config.max_target_positions - len(prompt) - 1
        self.register_buffer("forced", torch.tensor([*prompt, *[_CHOSEN] * words, rules.eos_token_id]))
        self.register_buffer("kinds", torch.tensor([*[_LANGUAGE] * len(prompt), _FIRST_WORD, *[_LATER_WORD] * words]))
        self.register_buffer("allowed", torch.ones(3, config.vocab_size, dtype=torch.bool))
        self.allowed[_LANGUAGE] = False
        self.allowed[_LANGUAGE, list(rules.lang_to_id.values()) if self.is_multilingual else []] = True
        self.allowed[_FIRST_WORD:, rules.suppress_tokens or []] = False
        self.allowed[_FIRST_WORD, rules.begin_suppress_tokens or []] = False
        for name, value in ("token", self.start), ("position", 0), ("spoken", _CHOSEN):
            self.register_buffer(name, torch.tensor([value]))

    @staticmethod
    def from_pretrained(name: str) -> Whisper:
        """`name` is a folder, or a model's name on the Hugging Face hub."""
        library = transformers()
        try:
            if (kind := library.AutoConfig.from_pretrained(name).model_type) != "whisper":
                raise pu.ArgumentError(f"{name} is a {kind} model. Give a Whisper model, such as openai/whisper-tiny.")
            network = library.WhisperForConditionalGeneration.from_pretrained(name, dtype=torch.float32)
            return Whisper(network, library.WhisperFeatureExtractor.from_pretrained(name)).eval()
        except (OSError, ValueError) as problem:
            raise pu.FormatError(f"The model {name} can't be loaded: {problem}") from problem

    def examples(self) -> dict[str, tuple[torch.Tensor, ...]]:
        return {"listen": (torch.zeros(self.sample_count), torch.tensor([_CHOSEN], dtype=torch.int32)), "step": ()}

    def spectrogram(self, samples: torch.Tensor) -> torch.Tensor:
        spectrum = torch.stft(samples, len(self.window), self.hop, window=self.window, return_complex=True)[:, :-1]
        levels = (self.mel_filters @ (spectrum.real**2 + spectrum.imag**2)).clamp(min=1e-10).log10()
        return (torch.maximum(levels, levels.max() - 8) + 4) / 4

    def listen(self, samples: torch.Tensor, language: torch.Tensor) -> None:
        """`samples` are 30 seconds at 16 kHz. `language` holds a language's token, or -1 to have it detected."""
        audio = self.network.model.encoder(self.spectrogram(samples)[None]).last_hidden_state[0]
        for layer in self.layers:
            layer.listen(audio)
        self.token.fill_(self.start)
        self.position.zero_()
        self.spoken.copy_(language)

    def step(self) -> dict[str, torch.Tensor]:
        """The first few tokens say the language and the task. The last one is `<|endoftext|>`."""
        decoder, position = self.network.model.decoder, self.position
        x = decoder.embed_tokens(self.token) + decoder.embed_positions.weight[position]
        is_written = torch.arange(len(self.forced))[None] <= position
        for layer in self.layers:
            x = layer(x, position, is_written)
        logits = self.network.proj_out(decoder.layer_norm(x))
        best = logits.masked_fill(~self.allowed[self.kinds[position]], -torch.inf).argmax(-1)
        forced = self.forced[position]
        if self.is_multilingual:
            forced = torch.where(position == 0, self.spoken, forced)
        self.token.copy_(torch.where(forced == _CHOSEN, best, forced))
        self.position.add_(1)
        return {"next_token": self.token.int()}
