"""A language model, an embedder and a reranker in one KServe server: all that retrieval needs.

python three_models.py --model_id HuggingFaceTB/SmolLM2-360M-Instruct --model_name chat
curl localhost:8080/v1/embeddings -d '{"model": "embedder", "input": ["Paris is in France."]}'
curl localhost:8080/v1/rerank -d '{"model": "reranker", "query": "Where is Paris?", "documents": ["In France.", "No."]}'
curl localhost:8080/v1/completions -d '{"model": "chat", "prompt": "Paris is in", "max_tokens": 8}'
"""

import argparse

import kserve

from kserve_llm import LLMModel, mount

if __name__ == "__main__":
    parser = argparse.ArgumentParser(parents=[kserve.model_server.parser])
    parser.add_argument("--model_id", required=True)
    parser.add_argument("--embedder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--reranker", default="cross-encoder/ms-marco-MiniLM-L6-v2")
    parser.add_argument("--host")
    flags = parser.parse_args()

    # Each has an engine of its own. The KV cache is given a size, or it would take the memory that the others need.
    chat = LLMModel(flags.model_name, flags.model_id, kv_cache_size="256Mi")
    server = kserve.ModelServer()
    mount(server, host=flags.host)
    server.start([chat, LLMModel("embedder", flags.embedder), LLMModel("reranker", flags.reranker)])
