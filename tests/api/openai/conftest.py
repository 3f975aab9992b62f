import pytest


@pytest.fixture(autouse=True)
def _offline_clients(only_loopback):
    """Every test here has a client that may try to reach its makers."""


@pytest.fixture(scope="session")
def server(full_server):
    return full_server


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
