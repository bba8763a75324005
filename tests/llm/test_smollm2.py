"""A real model, which is downloaded."""

import numpy as np
import pytest
import torch
import transformers
from llm.tiny_models import reference_logits
from pumice.apps import llm

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
MESSAGES = [{"role": "user", "content": "Pumice is a rough, porous glass. Why can it float for 12 months? 🌋"}]


@pytest.mark.slow
def test_smollm2_gives_the_tokens_logits_and_reply_of_transformers(device):
    model = llm.load(NAME, device=device, activations=None if device.target.is_cpu else "f32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    original = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).requires_grad_(False)
    tokens = model.encode(MESSAGES)
    assert tokens == tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    np.testing.assert_allclose(model.logits(tokens), reference_logits(original, tokens), rtol=0, atol=2e-3)
    reply = original.generate(torch.tensor([tokens]), max_new_tokens=8, do_sample=False)[0, len(tokens) :]
    assert "".join(model.generate(MESSAGES, max_tokens=8)) == tokenizer.decode(reply, skip_special_tokens=True)
