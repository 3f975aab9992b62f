"""Embedding and classifying on V1 `:predict` and V2 `infer`, in the shapes of KServe's Hugging Face runtime."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import orjson
from pydantic import AliasChoices, Field
from starlette.responses import Response

from kserve_llm.api.fields.base import ResponseDict, validated
from kserve_llm.api.fields.pooling import EmbeddingFields
from kserve_llm.api.http import large
from kserve_llm.api.http.routing import Call
from kserve_llm.api.v2 import tensors
from kserve_llm.errors import InvalidRequest, excerpt
from kserve_llm.service.catalog import Target
from kserve_llm.service.generate import Service
from kserve_llm.service.generation import Generation
from kserve_llm.service.pooling import collect_vectors
from kserve_llm.types import Task

INPUT, OUTPUT = "input-0", "output-0"  # an input may have any name


class PredictRequest(EmbeddingFields):
    """Texts for an embedding model or a classifier."""

    instances: list[str] = Field(validation_alias=AliasChoices("instances", "inputs"))
    """The texts. `inputs` is another name for them."""

    @classmethod
    def from_tensors(
        cls, inputs: Sequence[tuple[str, list[Any]]], parameters: Mapping[str, Any], wanted: Iterable[str]
    ) -> "PredictRequest":
        if len(inputs) != 1 or not all(isinstance(each, str | bytes) for each in inputs[0][1]):
            raise InvalidRequest("must be one BYTES tensor, which holds the texts", field="inputs")
        if unknown := [name for name in wanted if name != OUTPUT]:
            raise InvalidRequest(f"must name {OUTPUT}, got {excerpt(unknown[0])}", field="outputs")
        options = {name: each for name, each in parameters.items() if name not in tensors.FOR_THE_TRANSPORT}
        return validated(cls, options | {"instances": tensors.decoded(*inputs[0])}, "parameters")

    async def start(self, target: Target, size: int = 0, field: str = "inputs") -> "Predictions":
        """Queue the request. The caller must close the result's generation."""
        service, options = target.service, self.embedding_options()
        service.require_ready()
        use = "embed" if service.info.task is Task.EMBEDDING else "classify"
        if options and use == "classify":
            raise InvalidRequest(f"is for embedding models, but {service.name} classifies", field=min(options))
        generation = await service.generate(self.to_request(self.instances, field, use=use, **options))
        return Predictions(generation, service, {"model_name": target.name, "model_version": target.version})


class PredictError(ResponseDict):
    """Why a request was refused or failed. KServe itself answers for any name but an embedder's or a classifier's."""

    error: str
    """What went wrong."""


class PredictResponse(ResponseDict):
    """The answers."""

    predictions: list[list[float]] | list[int] | list[dict[str, float]]
    """For each text its vector or its class, or by the server's flags a probability or a logit for each class."""


def output_of(service: Service) -> tuple[str, list[int]]:
    """The datatype and the shape of a model's one output."""
    if service.info.task is Task.EMBEDDING:
        return "FP64", [-1, service.pooler.dimensions]
    return "BYTES" if service.config.return_probabilities or service.config.return_raw_logits else "INT64", [-1]


@dataclass
class Predictions:
    """A request that was accepted."""

    generation: Generation
    service: Service
    model: dict[str, str]  # the name and version of the model that answers

    async def rows(self) -> Any:
        vectors, pooler = await collect_vectors(self.generation), self.service.pooler
        if self.service.info.task is Task.EMBEDDING:
            return pooler.embeddings(vectors, self.generation.request)
        return pooler.classes(vectors)

    async def collect(self) -> list[tensors.Tensor]:
        rows, (datatype, _) = await self.rows(), output_of(self.service)
        if datatype == "FP64":
            return [tensors.Tensor(OUTPUT, datatype, list(rows.shape), rows.ravel().astype("<f8"))]
        return [tensors.Tensor(OUTPUT, datatype, [len(rows)], [*map(str, rows)] if datatype == "BYTES" else rows)]


async def predict(call: Call) -> Response:
    """Embed or classify texts, on KServe's V1 protocol."""
    target, body = await call.find(call.path["name"]), await call.body(PredictRequest)
    started = await body.start(target, field="instances")
    call.record.generation = started.generation
    rows, option = await started.rows(), orjson.OPT_NON_STR_KEYS
    size = len(rows) * target.service.info.vector_size // large.VALUES_A_TOKEN
    content = await large.WRITERS.run(
        lambda: orjson.dumps({"predictions": large.in_pieces(rows)}, option=option), size=size
    )
    return Response(content, media_type="application/json")
