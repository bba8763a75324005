"""Speaks a sentence from its phonemes, with a Piper voice. Usage: speak.py SOUND.wav PHONEMES [VOICE.onnx]

The phonemes are in IPA, as `espeak-ng --ipa` prints them. The voice decides how long each one lasts, so the length of
the sound depends on data. Without a voice of your own, it downloads one, for which it needs `huggingface_hub`.
"""

import json
import sys
import wave
from pathlib import Path

import numpy as np
from pumice.apps.onnx import InferenceSession

VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def downloaded_voice():
    from huggingface_hub import hf_hub_download

    hf_hub_download("rhasspy/piper-voices", f"{VOICE}.json")
    return hf_hub_download("rhasspy/piper-voices", VOICE)


def phoneme_ids(phonemes, table):
    """Piper wants a mark at each end, and a blank after each phoneme."""
    if unknown := sorted(set(phonemes) - table.keys()):
        sys.exit(f"The voice has no phoneme {unknown[0]!r}.")
    return np.int64([[number for symbol in f"^_{'_'.join(phonemes)}_$" for number in table[symbol]]])


def main(sound, phonemes, voice=None):
    voice = voice or downloaded_voice()
    settings = json.loads(Path(f"{voice}.json").read_text(encoding="utf-8"))
    ids, rate = phoneme_ids(phonemes, settings["phoneme_id_map"]), settings["audio"]["sample_rate"]
    scales = np.float32([settings["inference"][name] for name in ("noise_scale", "length_scale", "noise_w")])
    (samples,) = InferenceSession(voice).run(None, {"input": ids, "input_lengths": [ids.shape[1]], "scales": scales})

    with wave.open(str(sound), "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes((samples / max(abs(samples).max(), 0.01) * 32767).astype("<i2").tobytes())
    print(f"Wrote {samples.size / rate:.1f} s of speech to {sound}")


if __name__ == "__main__":
    main(*sys.argv[1:]) if sys.argv[2:] else sys.exit(__doc__)
