"""A language model in your own KServe server, with a logits processor, beside an ordinary model.

python own_model_server.py --model_id HuggingFaceTB/SmolLM2-360M-Instruct --model_name chat
curl localhost:8080/v2/models/chat/generate -d '{"text_input": "Hi", "logits_processors": ["NoRepeats"]}'
curl localhost:8080/v1/models/words:predict -H 'Content-Type: application/json' -d '{"instances": ["a b c"]}'
"""

import argparse
import math

import kserve

from kserve_llm import LLMModel, LogitsProcessor, mount


class NoRepeats(LogitsProcessor):
    """Never writes a token twice. Each reply has its own instance."""

    def __init__(self):
        self.written = []

    def accept(self, token):
        self.written.append(token)

    def apply(self, logits):
        logits[self.written] = -math.inf
        return logits


class Chat(LLMModel):
    logits_processors = (NoRepeats,)


class Words(kserve.Model):
    def __init__(self, name):
        super().__init__(name)
        self.ready = True

    def predict(self, payload, headers=None):
        return {"predictions": [len(text.split()) for text in payload["instances"]]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(parents=[kserve.model_server.parser])
    parser.add_argument("--model_id", required=True)
    parser.add_argument("--host")
    flags = parser.parse_args()

    server = kserve.ModelServer()
    if flags.host:
        mount(server, host=flags.host)  # otherwise the model mounts itself when it is started
    server.start([Chat(flags.model_name, flags.model_id, kv_cache_size="256Mi"), Words("words")])
