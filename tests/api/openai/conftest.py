import os
from pathlib import Path

import pytest

from tests.support.server import serve

os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"  # or importing litellm fetches it


@pytest.fixture(autouse=True)
def _offline_clients(only_loopback):
    """Every test here has a client that may try to reach its makers."""


@pytest.fixture(scope="session")
def server(tiny_model, tmp_path_factory):
    """The tiny model, with an alias, an adapter, a template that can think, and the Script processor."""
    import peft
    import torch
    from transformers import AutoModelForCausalLM

    from tests.support.tiny import CHAT_TEMPLATE

    adapters = tmp_path_factory.mktemp("adapters")
    torch.manual_seed(0)
    lora = peft.LoraConfig(r=4, lora_alpha=32, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    peft.get_peft_model(AutoModelForCausalLM.from_pretrained(tiny_model), lora).save_pretrained(adapters / "pirate")
    template = CHAT_TEMPLATE.replace("{{ message.content", "{{ message.reasoning_content }}{{ message.content")
    template += "{% if enable_thinking %}<think>{% endif %}"
    flags = ["--kv_cache_size", "64Mi", "--model_alias", "gpt-3.5-turbo-instruct", "--adapter_dir", adapters]
    flags += ["--chat_template", template, "--logits_processors", f"{Path(__file__).with_name('script.py')}:Script"]
    with serve(tiny_model, *flags) as running:
        yield running


@pytest.fixture(scope="session")
def client(server):
    import openai

    with openai.OpenAI(
        base_url=f"{server.url}/v1", api_key="-", max_retries=0, _strict_response_validation=True
    ) as each:
        yield each


@pytest.fixture(scope="session")
def reference(tiny_model):
    """From token ids to transformers' logprobs of what follows each."""
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(tiny_model, attn_implementation="eager").requires_grad_(False)
    return lambda ids: model(torch.tensor([ids])).logits[0].log_softmax(-1)
