"""The routes of the OpenAI dialect."""

from kserve_llm.api.http.routing import ErrorResponse
from kserve_llm.api.openai import embeddings, models, rerank, tokens
from kserve_llm.api.openai.chat import ChatCompletion, ChatCompletionChunk, ChatRequest, chat
from kserve_llm.api.openai.completions import Completion, CompletionRequest, complete
from kserve_llm.api.openai.replies import OPENAI, under_v1
from kserve_llm.api.openai.responses import routes as responses
from kserve_llm.api.tgi import schemas as tgi

ROUTES = [
    OPENAI.post(
        under_v1("/completions"), complete, CompletionRequest, Completion, event=Completion, ends_with_done=True
    ),
    OPENAI.post(
        under_v1("/chat/completions"), chat, ChatRequest, ChatCompletion, event=ChatCompletionChunk, ends_with_done=True
    ),
    *responses.ROUTES,
    OPENAI.post(under_v1("/embeddings"), embeddings.embed, embeddings.EmbeddingRequest, embeddings.EmbeddingList),
    OPENAI.post([*under_v1("/rerank"), "/v2/rerank", "/rerank"], rerank.rerank, rerank.RerankRequest, rerank.Reranked),
    OPENAI.get(under_v1("/models"), models.list_models, models.ModelList),
    OPENAI.get(under_v1("/models/{name:path}"), models.show_model, models.ModelCard),
    OPENAI.post(
        [*under_v1("/tokenize"), "/tokenize"],
        tokens.tokenize,
        tokens.TokenizePrompt | tgi.TokenizeRequest,
        tokens.Tokenized | list[tgi.SimpleToken],
        error=OPENAI.error_schema | ErrorResponse,
    ),
    OPENAI.post(
        [*under_v1("/detokenize"), "/detokenize"], tokens.detokenize, tokens.DetokenizeRequest, tokens.Detokenized
    ),
    OPENAI.get([*under_v1("/tokenizer_info"), "/tokenizer_info"], tokens.tokenizer_info, tokens.TokenizerInfo),
]
