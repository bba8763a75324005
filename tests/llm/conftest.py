import pytest
from llm.tiny_models import add_tokenizer, tiny_model, write_gguf
from pumice.apps import llm


@pytest.fixture(scope="session")
def tiny_file(tmp_path_factory):
    return write_gguf(tiny_model("llama"), tmp_path_factory.mktemp("llm") / "tiny.gguf", metadata=add_tokenizer)


@pytest.fixture(scope="session")
def tiny(tiny_file, device):
    return llm.load(tiny_file, context=600, device=device, activations="f16")
