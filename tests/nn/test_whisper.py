"""`pumice transcribe`, against transformers' own spectrogram and decoding."""

import subprocess

import numpy as np
import pumice as pu
import pytest
from click.testing import CliRunner
from nn.support import nn
from pumice.apps.cli import main
from pumice.apps.models.transcription import read_audio, transcripts, windows

transformers, soundfile = pytest.importorskip("transformers"), pytest.importorskip("soundfile")
END, START, LANGUAGES, TRANSCRIBE, NO_TIMESTAMPS = 50, 51, {"<|en|>": 52, "<|de|>": 53, "<|ja|>": 54}, 56, 57


def tiny_whisper():
    """It hears one second."""
    from pumice.apps.models.whisper import Whisper

    sizes = {
        f"{side}_{name}": size
        for side in ("encoder", "decoder")
        for name, size in [("layers", 1), ("attention_heads", 2), ("ffn_dim", 32)]
    }
    special = {"pad_token_id": END, "bos_token_id": END, "eos_token_id": END, "decoder_start_token_id": START}
    config = transformers.WhisperConfig(
        vocab_size=58, num_mel_bins=16, d_model=16, max_source_positions=50, max_target_positions=16, init_std=0.6,
        **sizes, **special,
    )  # fmt: skip
    network = transformers.WhisperForConditionalGeneration(config).eval()
    network.generation_config = transformers.GenerationConfig(
        is_multilingual=True, lang_to_id=LANGUAGES, task_to_id={"translate": 55, "transcribe": TRANSCRIBE},
        no_timestamps_token_id=NO_TIMESTAMPS, suppress_tokens=[*range(9), *range(51, 58)], begin_suppress_tokens=[END],
        max_length=16, **special,
    )  # fmt: skip
    features = transformers.WhisperFeatureExtractor(16, chunk_length=1)
    return Whisper(network, features), features


def pytorchs_tokens(network, features, samples, **options):
    spectrogram = features(samples, sampling_rate=16000, return_tensors="pt").input_features
    return network.generate(spectrogram, return_dict_in_generate=True, **options).sequences[0].tolist()


@pytest.mark.slow
def test_tokens_are_those_of_transformers(device):
    model, features = tiny_whisper()
    module, time = pu.LoadedModule(nn.build_methods(model, model.examples(), target=device.target)), np.arange(12000)
    for pitch, language in (0.1, None), (0.9, None), (0.9, "ja"):
        samples = np.float32(np.sin(time * pitch) * np.sin(time / 700) + np.sin(time**2 / 9000) / 9)
        (found,) = transcripts(module, samples, LANGUAGES.get(f"<|{language}|>", -1), END)
        expected = pytorchs_tokens(model.network, features, samples, language=language, task="transcribe")
        assert [START, *found][:16] == expected[:16] and found[-1] == END and len(set(found)) > 5


def test_long_audio_is_cut_at_a_pause():
    samples = np.ones(1_000_000, np.float32)
    samples[440_000:444_000] = 0
    pieces = list(windows(samples, 480_000))
    assert [len(each) for each in pieces] == [480_000] * 3
    assert pieces[0].sum() == 440_000 and sum(each.sum() for each in pieces) == samples.sum()


def test_audio_is_mixed_and_resampled(tmp_path):
    tone = np.sin(2 * np.pi * 440 * np.arange(44100) / 44100)
    soundfile.write(tmp_path / "tone.flac", np.stack([tone * 0.8, tone * 0.2], 1), 44100)
    expected = np.sin(2 * np.pi * 440 * np.arange(16000) / 16000) / 2
    np.testing.assert_allclose(read_audio(tmp_path / "tone.flac")[200:-200], expected[200:-200], atol=1e-3)


def test_bad_input(tmp_path):
    (tmp_path / "text.wav").write_text("no sound")
    soundfile.write(tmp_path / "quiet.wav", np.zeros(10), 16000)
    for name, options, message in (
        ("text.wav", [], "Give a WAV"),
        ("quiet.wav", ["-m", str(tmp_path)], "can't be loaded"),
    ):
        result = CliRunner().invoke(main, ["transcribe", str(tmp_path / name), *options])
        assert result.exit_code == 1 and message in result.output


@pytest.mark.slow
def test_whisper_tiny_from_the_command_line_and_c(tmp_path, c_program):
    speech, saved, name = tmp_path / "speech.wav", tmp_path / "whisper.pmx", "openai/whisper-tiny"
    subprocess.run(["espeak-ng", "-s", "150", "-w", speech, "It runs home through the forest."], check=True)
    result = CliRunner().invoke(main, ["transcribe", str(speech), "--save", str(saved)], catch_exceptions=False)
    network, processor = (
        each.from_pretrained(name)
        for each in (transformers.WhisperForConditionalGeneration, transformers.WhisperProcessor)
    )
    expected = pytorchs_tokens(network, processor.feature_extractor, read_audio(speech))
    assert (
        result.stdout == processor.decode(expected, skip_special_tokens=True).strip() + "\n"
        and "forest" in result.stdout
    )
    read_audio(speech).tofile(tmp_path / "speech.f32")
    assert c_program(saved, "transcribe.c", tmp_path / "speech.f32") == expected[1:]
