"""POST /v1/rerank, with the fields of KServe's, Cohere's and Jina's clients."""

import secrets
from typing import NotRequired

from pydantic import Field

from kserve_llm.api.fields.base import Ignored, Int, Off, RequestSchema, ResponseDict, Unsupported
from kserve_llm.api.fields.pooling import InputFields
from kserve_llm.api.http.routing import Call
from kserve_llm.api.openai.embeddings import InputUsage, input_usage
from kserve_llm.errors import InvalidRequest
from kserve_llm.service.pooling import collect_vectors


class Document(RequestSchema):
    """A document as an object."""

    text: str
    """What is ranked."""


class RerankRequest(InputFields):
    """A query, and the documents to order by how well they answer it."""

    model: str | None = None
    """The model or an alias. Without it, the server's first reranker."""
    query: str
    """What the documents are to answer."""
    documents: list[str | Document]
    """Each is scored together with the query."""
    top_n: Int = Field(0, ge=0)
    """Return only this many of the best. 0 is all."""
    return_documents: bool = True
    """Repeat each document's text in its result."""
    max_tokens_per_doc: Int | None = Field(None, ge=1)
    """Cut each document to this many tokens, and further if the pair would not fit."""
    rank_fields: list[str] | None = None
    """Only `text` can be ranked."""
    use_activation: bool = True
    """False gives the logits as scores."""
    raw_scores: Off = False
    max_tokens_per_query: Unsupported = None
    max_chunks_per_doc: Unsupported = None
    user: Ignored = None
    request_id: Ignored = None


class RankedText(ResponseDict):
    """A document in a result."""

    text: str
    """As it was sent."""


class RerankResult(ResponseDict):
    """One document's score."""

    index: int
    """Its place in the request."""
    relevance_score: float
    """The model's logit, after the activation that its config names, or else a sigmoid."""
    document: NotRequired[RankedText]
    """Unless `return_documents` is false."""


class Reranked(ResponseDict):
    """The documents, best first."""

    id: str
    """Names the reply."""
    model: str
    """The model that answered."""
    usage: InputUsage
    """The tokens read. The query counts once for each document."""
    results: list[RerankResult]
    """Best first."""


async def rerank(call: Call) -> Reranked:
    """Order documents by their relevance to a query."""
    body = await call.body(RerankRequest)
    if body.rank_fields not in (None, [], ["text"]):
        raise InvalidRequest('must be ["text"]: no other field of a document is read', field="rank_fields")
    if body.max_tokens_per_doc and body.truncate is None:
        body.truncate = True
    service = (await call.find(body.model or call.catalog.first_that("rerank"))).service
    texts = [each if isinstance(each, str) else each.text for each in body.documents]
    asked = {"use": "rerank", "query": body.query, "document_tokens": body.max_tokens_per_doc}
    generation = await call.generate(service, body.to_request(texts, "documents", **asked))
    scores = service.pooler.scores(await collect_vectors(generation), body.use_activation)
    best = sorted(range(len(texts)), key=lambda index: -scores[index])[: body.top_n or None]
    results = [RerankResult(index=index, relevance_score=scores[index]) for index in best]
    for result in results if body.return_documents else ():
        result["document"] = {"text": texts[result["index"]]}
    return Reranked(
        id=f"rerank-{secrets.token_hex(12)}", model=service.name, usage=input_usage(generation), results=results
    )
