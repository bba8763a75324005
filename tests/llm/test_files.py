"""Files that can't be run are refused with the cause, before anything is compiled."""

import codecs
import json

import gguf
import numpy as np
import pumice as pu
import pytest
import transformers
from click.testing import CliRunner
from llm.tiny_models import tiny_model, write_gguf
from pumice.apps import llm
from pumice.apps.cli import main
from pumice.apps.llm.loading import read_checkpoint


@pytest.fixture(autouse=True)
def nothing_is_compiled(monkeypatch):
    monkeypatch.setattr(pu, "compile", lambda *_, **__: pytest.fail("compiled"))


@pytest.fixture
def folder(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path)
    return tmp_path


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({key: value for key, value in config.items() if value != "gone"}))


@pytest.mark.parametrize("kept", [0, 3, 20, 500, 5000, 20000, -1])
def test_a_truncated_gguf_file(tiny_file, tmp_path, kept):
    (tmp_path / "cut.gguf").write_bytes(tiny_file.read_bytes()[:kept])
    with pytest.raises(pu.FormatError, match=r"cut\.gguf is (cut short|not a GGUF file)"):
        llm.load(tmp_path / "cut.gguf")


@pytest.mark.parametrize("kept", [0, 5, 100, -1])
@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_a_truncated_file_in_a_folder(folder, name, kept):
    (folder / name).write_bytes((folder / name).read_bytes().strip()[:kept])
    with pytest.raises(pu.FormatError, match=f"{name} is (cut short|missing or empty)"):
        llm.load(folder)


def test_a_damaged_header_gives_only_pumices_errors(tmp_path):
    data, refused = write_gguf(tiny_model("llama"), tmp_path / "tiny.gguf").read_bytes(), 0
    for at in range(0, 900, 2):
        (tmp_path / "damaged.gguf").write_bytes(data[:at] + b"\xf7" + data[at + 1 :])
        try:
            read_checkpoint(tmp_path / "damaged.gguf")
        except pu.PumiceError:
            refused += 1
    assert refused > 200


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metadata": lambda writer: writer.add_string("general.architecture", "mamba")}, "'mamba'.*runs llama, qwen2"),
        ({"metadata": lambda writer: writer.add_rope_scaling_type(gguf.RopeScalingType.LONGROPE)}, "'longrope'"),
        ({"metadata": lambda writer: writer.add_rope_dimension_count(12)}, "rotates 12 of a head's 16"),
        ({"metadata": lambda writer: writer.add_head_count_kv(3)}, "4 heads of 16 that share 3"),
        ({"metadata": lambda writer: writer.add_head_count_kv(4)}, r"attn_k.weight has the shape \(32, 64\)"),
        ({"metadata": lambda writer: writer.add_block_count(3)}, "lacks the tensor blk.2"),
        ({"metadata": lambda writer: writer.add_block_count(1)}, "doesn't use.*blk.1"),
        ({"encode": lambda _, values: (values.astype(np.int8), None)}, "token_embd.weight in I8.*Q4_K"),
    ],
)
def test_a_gguf_file_that_cannot_run(tmp_path, options, message):
    with pytest.raises(pu.PumiceError, match=message):
        llm.load(write_gguf(tiny_model("mistral", head_dim=16), tmp_path / "tiny.gguf", **options))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "'gpt2'.*runs llama, mistral"),
        ({"hidden_size": "gone"}, "lacks 'hidden_size'"),
        ({"num_hidden_layers": "two"}, "makes no sense"),
        ({"hidden_act": "relu"}, "'relu'"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "'longrope'"),
    ],
)
def test_a_folder_that_cannot_run(folder, changes, message):
    edit_config(folder, **changes)
    with pytest.raises(pu.PumiceError, match=message):
        llm.load(folder)


def test_an_older_config_saved_on_windows_means_the_same(folder):
    expected, rope = read_checkpoint(folder).hyperparameters, dict(tiny_model("llama").config.rope_parameters)
    edit_config(folder, rope_parameters="gone", rope_theta=rope.pop("rope_theta"), rope_scaling=rope, head_dim="gone")
    (folder / "config.json").write_bytes(codecs.BOM_UTF8 + (folder / "config.json").read_bytes() + b"\r\n")
    np.testing.assert_equal(vars(read_checkpoint(folder).hyperparameters), vars(expected))


def test_gemma_3s_text_model_is_read_from_the_model_with_vision(tmp_path):
    text = tiny_model("gemma3_text")
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(text_config=text.config.to_dict(), vision_config=vision, mm_tokens_per_image=4)
    whole = transformers.Gemma3ForConditionalGeneration(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.save_pretrained(tmp_path / "whole")
    text.save_pretrained(tmp_path / "text")
    found, expected = (read_checkpoint(tmp_path / name) for name in ("whole", "text"))
    np.testing.assert_equal(vars(found.hyperparameters), vars(expected.hyperparameters))
    np.testing.assert_equal(*({name: each.floats() for name, each in one.tensors.items()} for one in (found, expected)))


def test_a_split_gguf_file_is_read_whole(tiny_file, tmp_path):
    original, writer = (
        gguf.GGUFReader(tiny_file),
        gguf.GGUFWriter(tmp_path / "split.gguf", "llama", split_max_tensors=9),
    )
    for name, field in original.fields.items():
        if name.startswith("llama."):
            writer.add_key_value(name, field.contents(), field.types[0])
    for tensor in original.tensors:
        writer.add_tensor(tensor.name, tensor.data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    tensors = read_checkpoint(tmp_path / "split-00001-of-00003.gguf").tensors
    expected = {tensor.name: tensor.data for tensor in original.tensors if tensor.name != "rope_freqs.weight"}
    np.testing.assert_equal({name: tensor.floats() for name, tensor in tensors.items()}, expected)


@pytest.mark.parametrize(
    ("memory", "message"), [(500_000, "A context of 384 would fit"), (100_000, r"under 8\.0 bits a weight")]
)
def test_a_model_too_large_for_the_device_says_what_would_fit(tiny_file, device, monkeypatch, memory, message):
    monkeypatch.setattr(device, "memory_bytes", memory)
    with pytest.raises(
        pu.DeviceError, match=f"needs 399kB for its weights and 524kB for a context of 2,048.*{message}"
    ):
        llm.load(tiny_file, device=device, activations="f16")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["missing.gguf", "hi"], "no file or folder missing.gguf"),
        (["models/missing.gguf", "hi"], "no file or folder"),
        (["FILE", "#" * 99, "--raw", "--context", "50"], "has 99 tokens, but a context of 50 has room for 49"),
        (["FILE", "hi", "--context", "5000"], "from 1 to 2,048"),
        (["FILE", "hi", "--top-p", "90"], "top_p is 90.0"),
        (["FILE", "hi", "--activations", "f8"], "Give one of f32, f16"),
        (["FOLDER", "hi"], "has no tokenizer.json"),
    ],
)
def test_the_command_refuses_before_it_loads(tiny_file, folder, words, message):
    words = [{"FILE": str(tiny_file), "FOLDER": str(folder)}.get(word, word) for word in words]
    result = CliRunner().invoke(main, ["generate", *words])
    assert result.exit_code == 1 and message in result.stderr
