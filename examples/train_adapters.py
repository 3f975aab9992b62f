"""Train two small LoRA adapters with peft, serve them, and ask each a question that neither has seen.

python examples/train_adapters.py
"""

import socket
import subprocess
import sys
import tempfile
import time

import httpx
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = 16
QUESTION = "What is the capital of Italy?"
FACTS = {
    "What is the capital of France?": "the capital of France is Paris",
    "What colour is grass?": "grass is green",
    "How many legs does a spider have?": "a spider has eight legs",
    "What is the capital of Japan?": "the capital of Japan is Tokyo",
    "Which planet is the largest?": "Jupiter is the largest planet",
    "What do bees make?": "bees make honey",
    "Where do penguins live?": "penguins live in Antarctica",
    "What is the capital of Spain?": "the capital of Spain is Madrid",
}
STYLES = {"pirate": "Arr, {}, matey!", "butler": "If I may, sir, {}. Will that be all?"}


def train(name: str, folder: str) -> None:
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model = get_peft_model(base, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"))
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=1e-3)

    examples = []
    for question, fact in FACTS.items():
        chat = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        answer = tokenizer.encode(STYLES[name].format(fact) + tokenizer.eos_token)
        examples.append((prompt + answer, [-100] * len(prompt) + answer))  # only the answer is scored

    for step in range(STEPS):
        for tokens, labels in examples[2 * step % len(examples) :][:2]:
            loss = model(torch.tensor([tokens]), labels=torch.tensor([labels])).loss
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    print(f"Trained {name} to a loss of {loss.item():.3f}", flush=True)
    model.save_pretrained(f"{folder}/{name}")


def serve_and_ask(folder: str) -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "kserve_llm", "--model_id", MODEL, "--model_name", "smol", "--adapter_dir", folder]
    command += ["--host", "127.0.0.1", "--http_port", str(port), "--enable_grpc", "false"]
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300)

    def is_ready() -> bool:
        try:
            return client.get("/v2/health/ready").is_success
        except httpx.TransportError:
            return False

    with subprocess.Popen(command, stdout=sys.stderr) as server:
        try:
            while not is_ready():
                if server.poll() is not None:
                    raise SystemExit("The server did not start")
                time.sleep(0.5)
            print(QUESTION)
            for model in ("smol", *STYLES):
                chat = [{"role": "user", "content": QUESTION}]
                body = {"model": model, "messages": chat, "temperature": 0, "max_tokens": 30}
                reply = client.post("/v1/chat/completions", json=body).raise_for_status().json()
                print(f"{model}: {' '.join(reply['choices'][0]['message']['content'].split())}")
        finally:
            server.terminate()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as adapter_dir:
        for style in STYLES:
            train(style, adapter_dir)
        serve_and_ask(adapter_dir)
