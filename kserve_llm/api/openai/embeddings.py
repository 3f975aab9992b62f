"""POST /v1/embeddings."""

import base64
from typing import Any, Literal

import orjson
from pydantic import StrictInt
from starlette.responses import Response

from kserve_llm.api.fields.base import Ignored, Kind, Off, ResponseDict, Unsupported
from kserve_llm.api.fields.pooling import EmbeddingFields
from kserve_llm.api.http import large
from kserve_llm.api.http.routing import Call
from kserve_llm.service.generation import Generation
from kserve_llm.service.pooling import collect_vectors


class EmbeddingRequest(EmbeddingFields):
    """Texts to embed."""

    model: str | None = None
    """The model or an alias. Without it, the server's first embedding model."""
    input: str | list[str] | list[StrictInt] | list[list[StrictInt]]  # or ["1", 2] would be token ids
    """A text or its token ids, or a list of either."""
    encoding_format: Literal["float", "base64"] = "float"
    """base64 holds little-endian float32."""
    # These are vLLM's, Jina's and Voyage's. Dropping one would give other vectors than the client asked for.
    embed_dtype: Literal["float32"] = "float32"
    """No other type is sent."""
    endianness: Literal["little", "native"] = "little"
    """No other order is sent."""
    embedding_type: Literal["float"] = "float"
    """Use `encoding_format`."""
    output_dtype: Literal["float"] = "float"
    """No other type is sent."""
    output_dimension: Unsupported = None
    task: Unsupported = None
    late_chunking: Off = False
    use_activation: bool | None = None
    """vLLM's name for `normalize`."""
    user: Ignored = None
    request_id: Ignored = None


class Embedding(ResponseDict):
    """One input's vector."""

    object: Kind[Literal["embedding"]]
    index: int
    """The input's place in the request."""
    embedding: list[float] | str
    """The values, as `encoding_format` asked."""


class InputUsage(ResponseDict):
    """The tokens that a request read."""

    prompt_tokens: int
    """Over all inputs, with their prompts and special tokens."""
    total_tokens: int
    """The same."""


class EmbeddingList(ResponseDict):
    """A vector for each input."""

    object: Kind[Literal["list"]]
    data: list[Embedding]
    """In the order of the inputs."""
    model: str
    """The model that answered."""
    usage: InputUsage
    """The tokens read."""


def input_usage(generation: Generation) -> InputUsage:
    return {"prompt_tokens": generation.prompt_tokens, "total_tokens": generation.prompt_tokens}


async def embed(call: Call) -> Response:
    """Embed texts."""
    body = await call.body(EmbeddingRequest)
    if body.normalize is None:
        body.normalize = body.use_activation
    service = (await call.find(body.model or call.catalog.first_that("embed"))).service
    inputs: Any = body.input
    inputs = [inputs] if isinstance(inputs, str) or (inputs and isinstance(inputs[0], int)) else inputs
    generation = await call.generate(service, body.to_request(inputs, "input", use="embed", **body.embedding_options()))
    vectors = await collect_vectors(generation)

    def write() -> bytes:
        rows: Any = service.pooler.embeddings(vectors, generation.request)
        if body.encoding_format == "base64":
            rows = [base64.b64encode(row.astype("<f4").tobytes()).decode() for row in rows]
        else:
            rows = map(large.in_pieces, rows)
        data = [{"object": "embedding", "index": index, "embedding": row} for index, row in enumerate(rows)]
        return orjson.dumps({"object": "list", "data": data, "model": service.name, "usage": input_usage(generation)})

    content = await large.WRITERS.run(write, size=vectors.size // large.VALUES_A_TOKEN)
    return Response(content, media_type="application/json")
