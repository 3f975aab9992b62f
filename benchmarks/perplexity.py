"""The perplexity of a checkpoint or a GGUF file, as the engine computes it, and as transformers does in float32.

python -m benchmarks.perplexity MODEL [--quantize int4] [--tokens 20000] [--no_reference]

The text is Python's own `pydoc_data.topics`, so compare figures only within one Python version. transformers is given
the weights as this package widens them, which the tests hold to each format's own tools. It needs 4 bytes a parameter.
"""

import argparse
import math
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
from accelerate import init_empty_weights
from transformers import AutoModelForCausalLM

from kserve_llm.config import EngineConfig
from kserve_llm.kernels.weight import FORMATS, Weight
from kserve_llm.models.batch import Batch, BatchEntry
from kserve_llm.models.config import read_config
from kserve_llm.models.weights.select import open_checkpoint
from kserve_llm.runtime.start import load_runner
from kserve_llm.storage.tokenizer import read_tokenizer
from kserve_llm.system.hardware import format_size
from kserve_llm.types import BLOCK_SIZE

TEXT, WINDOW = "".join(topics.values()), 500
CPU, EMBEDDING, HEAD = torch.device("cpu"), "model.embed_tokens.weight", "lm_head.weight"


@torch.no_grad()
def perplexity(logits_of, tokens):
    """Each window stands alone. `logits_of` gives a row for each of its tokens but the last."""
    windows = [tokens[start : start + WINDOW] for start in range(0, len(tokens) - 1, WINDOW)]
    losses = [
        torch.nn.functional.cross_entropy(logits_of(window).cpu(), torch.tensor(window[1:]), reduction="sum").item()
        for window in windows
    ]
    return math.exp(sum(losses) / sum(len(window) - 1 for window in windows))


def engine_perplexity(runner, tokens):
    def logits_of(window):
        blocks = list(range(-(-WINDOW // BLOCK_SIZE) * len(runner.info.cache_groups)))
        states = runner.forward(Batch.build([BatchEntry(0, window, 0, blocks, range(len(window) - 1))]))
        runner.release(0)
        return runner.logits(states, [None] * len(states))

    return perplexity(logits_of, tokens)


def widened_model(folder, config):
    """transformers' model of a fused family, on the values that the checkpoint or --quantize gives each weight."""
    hf_config = read_config(folder, config)
    checkpoint = open_checkpoint(folder, hf_config, config)
    with init_empty_weights():
        model = AutoModelForCausalLM.from_config(hf_config, dtype=torch.float32)
    head = HEAD if HEAD in checkpoint else EMBEDDING

    def widened(name, shape):
        if len(shape) == 1:
            return checkpoint.read(name, *shape).to(torch.float32, copy=True)
        matrix = checkpoint.matrix(name, *shape)
        if isinstance(matrix, Weight):
            matrix = (matrix.as_head() if name == head else matrix).for_kernels(CPU)
        return (matrix.stored(CPU, torch.float32) if isinstance(matrix, Weight) else matrix).widen()

    shapes = {name: tensor.shape for name, tensor in model.state_dict().items() if name != HEAD or head == HEAD}
    weights = {name: widened(name, shape) for name, shape in shapes.items()}
    model.load_state_dict(weights | {HEAD: weights[head]}, assign=True)
    if hasattr(hf_config, "rope_freqs"):  # how GGUF keeps Llama 3's scaling
        model.model.rotary_emb.inv_freq /= torch.tensor(hf_config.rope_freqs)
    return model.eval()


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="as --model_id takes it")
    parser.add_argument("--gguf_file")
    parser.add_argument("--quantize", choices=[name for name in FORMATS if name])
    parser.add_argument("--kernels", default="auto")
    parser.add_argument("--tokens", type=int, default=20_000)
    parser.add_argument("--no_reference", action="store_true", help="leave transformers out, which takes the longest")
    options = parser.parse_args(arguments)
    settings = {name: getattr(options, name) for name in ("gguf_file", "quantize", "kernels")}
    config = EngineConfig(model_id=options.model, max_model_len=WINDOW, max_num_seqs=1, **settings)

    start = time.monotonic()
    runner = load_runner(config)
    info, seconds = runner.info, time.monotonic() - start
    tokens = read_tokenizer(info.folder, False)(TEXT, verbose=False).input_ids[: max(2, options.tokens)]
    held = f"{format_size(info.weight_bytes)} in {info.quantization or info.dtype}"
    print(f"{options.model}: {held}, loaded in {seconds:.0f} s; {info.kernels} kernels; {len(tokens):,} tokens")
    results = [engine_perplexity(runner, tokens)]
    print(f"engine        {results[0]:.4f}", flush=True)
    del runner
    if not options.no_reference:
        model = widened_model(Path(info.folder), config)
        results.append(perplexity(lambda window: model(torch.tensor([window[:-1]]), use_cache=False).logits[0], tokens))
        print(f"transformers  {results[1]:.4f}, from which the engine differs by {results[0] / results[1] - 1:+.2%}")
    return results


if __name__ == "__main__":
    main()
