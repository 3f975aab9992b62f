"""Make a response, and read or delete a stored one."""

from collections.abc import AsyncIterator
from functools import cache
from typing import Any, Literal

import orjson
from pydantic import Field, TypeAdapter
from starlette.responses import Response

from kserve_llm.api.fields.base import Ignored, Int, Kind, RequestSchema, ResponseDict
from kserve_llm.api.http import large
from kserve_llm.api.http.routing import Call, Route, parsed
from kserve_llm.api.http.sse import EventStream
from kserve_llm.api.openai.replies import OPENAI, new_id, under_v1
from kserve_llm.api.openai.responses.builder import ResponseBuilder
from kserve_llm.api.openai.responses.items import HostedCallItem, Item, ItemReference, as_stored
from kserve_llm.api.openai.responses.output import ModelResponse, ResponseEvent
from kserve_llm.api.openai.responses.request import ResponseRequest
from kserve_llm.api.openai.responses.store import ResponseStore, StoredItem, StoredResponse, stored_json
from kserve_llm.api.openai.responses.tools import HostedTool
from kserve_llm.errors import InvalidRequest, NotFound, RequestError, excerpt
from kserve_llm.service.catalog import Catalog
from kserve_llm.service.request import Chunk

_ITEM = TypeAdapter[Item](Item)


class RetrieveQuery(RequestSchema):
    """The query string of a request for a stored response."""

    stream: Literal["false"] = "false"
    """A stored response cannot be streamed again."""
    include: Ignored = Field(None, alias="include[]")


class PageQuery(RetrieveQuery):
    """Which page of a stored response's input to list."""

    limit: Int = Field(20, ge=1, le=100)
    """Most items."""
    order: Literal["asc", "desc"] = "desc"
    """Oldest or newest first."""
    after: str | None = None
    """The last item of the page before."""


class ItemList(ResponseDict):
    """A page of a stored response's input."""

    object: Kind[Literal["list"]]
    data: list[dict[str, Any]]
    """The items, those of previous responses too."""
    first_id: str | None
    """The id of the page's first item."""
    last_id: str | None
    """What the next page's request gives as `after`."""
    has_more: bool
    """Whether there is a next page."""


class DeletedResponse(ResponseDict):
    """A response that is no longer stored."""

    id: str
    """Its id."""
    object: Kind[Literal["response"]]
    deleted: Literal[True]
    """A failure is an error."""


@cache
def _store(catalog: Catalog) -> ResponseStore:
    return ResponseStore(catalog.config)


def _not_stored(call: Call, given: str) -> str:
    """The same words for an id that is another client's as for one that never was."""
    if not call.catalog.config.store_responses:
        return f"{excerpt(given)} is not stored: this server keeps no responses (--no_store_responses)"
    return f"{excerpt(given)} is not stored: it was not kept, has expired, or is of another replica, tenant or key"


def _conversation(call: Call, body: ResponseRequest) -> list[Item | StoredItem]:
    """The previous response's items and then the request's own, with each reference looked up."""
    store, owner, items = _store(call.catalog), call.record.owner, list[Item | StoredItem]()
    if body.previous_response_id:
        if (previous := store.get(owner, body.previous_response_id)) is None:
            problem = _not_stored(call, body.previous_response_id)
            raise InvalidRequest(problem, field="previous_response_id", code="previous_response_not_found")
        items += [*previous.input, *previous.output]
    for index, item in enumerate(body.items):
        found = store.item(owner, item.id) if isinstance(item, ItemReference) else item
        if found is None:
            raise NotFound(_not_stored(call, item.id or ""), field=f"input.{index}.id", code="item_not_found")
        if isinstance(item, HostedCallItem):
            call.ignore(f"input.{index} ({item.type})")
        else:
            items.append(found)
    return items


def _stored_size(call: Call, items: list[Item | StoredItem]) -> int:
    """A short request could otherwise name gigabytes."""
    size = sum(len(item.data) for item in items if isinstance(item, StoredItem))
    if size > (limit := call.catalog.max_body_size):
        problem = f"must name at most {limit} bytes of stored items (--max_body_size), got {size}"
        raise InvalidRequest(problem, field="input", code="context_length_exceeded")
    return size


def _to_store(response: ModelResponse, items: list[Item | StoredItem]) -> StoredResponse:
    inputs = []
    for item in items:
        if not isinstance(item, StoredItem):
            item_id = item.id or new_id("item_")
            item = StoredItem(item_id, stored_json(as_stored(item, item_id)), findable=not item.id)
        inputs.append(item)
    outputs = [StoredItem(item["id"], stored_json(item), findable=True) for item in response["output"]]
    return StoredResponse(stored_json(response), inputs, outputs)


async def respond(call: Call) -> Response | EventStream:
    """Answer a conversation, as output items."""
    body = await call.body(ResponseRequest)
    target = await call.find(body.model)
    for index, tool in enumerate(body.tools):
        if isinstance(tool, HostedTool):
            call.ignore(f"tools.{index} ({tool.type})")
    stores = body.store and call.catalog.config.store_responses
    if body.store and not stores and "store" in body.model_fields_set:
        call.ignore("store")
    items = _conversation(call, body)
    size = len(call.raw) + _stored_size(call, items)
    loaded = (_ITEM.validate_json(item.data) if isinstance(item, StoredItem) else item for item in items)
    request, tools = await parsed(size, lambda: body.request_for(target, list(loaded)))
    generation = await call.generate(target.service, request)
    response = body.opening(target.name, generation.parameters, stores)
    builder = ResponseBuilder(response, generation, tools, body.wants_logprobs, body.stream)

    async def store() -> None:
        """Before the client sees the end, as its next request may name this one."""
        if stores:
            stored = await parsed(size + 100 * generation.completion_tokens, lambda: _to_store(response, items))
            _store(call.catalog).put(call.record.owner, response["id"], stored)
        items.clear()  # or a deleted item could be found until this call's garbage is collected

    async def events() -> AsyncIterator[bytes]:
        yield builder.take_events()
        try:
            async for chunks in generation:
                builder.add(chunks)
                if chunks[-1].finish:
                    await store()
                yield builder.take_events()
        except RequestError as error:
            builder.fail(error)
            yield builder.take_events()
            raise

    def write(choices: list[list[Chunk]]) -> bytes:
        builder.add(choices[0])
        return orjson.dumps(response)

    if body.stream:
        return EventStream(events())
    content = await large.collect(generation, target.service.config, write)
    await store()
    return Response(content, media_type="application/json")


def _stored(call: Call) -> StoredResponse:
    if (stored := _store(call.catalog).get(call.record.owner, call.path["id"])) is None:
        raise NotFound(f"the response {_not_stored(call, call.path['id'])}", code="response_not_found")
    return stored


async def retrieve(call: Call) -> Response:
    """Give a stored response again."""
    call.query(RetrieveQuery)
    return Response(_stored(call).body, media_type="application/json")


async def delete(call: Call) -> DeletedResponse:
    """Forget a stored response."""
    _stored(call)
    _store(call.catalog).delete(call.record.owner, call.path["id"])
    return {"id": call.path["id"], "object": "response", "deleted": True}


async def list_input(call: Call) -> dict[str, Any]:
    """List the input of a stored response."""
    query = call.query(PageQuery)
    items = _stored(call).input[:: 1 if query.order == "asc" else -1]
    # An id may come twice, so a page starts behind its last place, and paging always ends.
    starts = {None: 0} | {item.id: index for index, item in enumerate(items, 1)}
    if query.after not in starts:
        raise InvalidRequest(f"must be the id of one of the items, got {excerpt(query.after)}", field="after")
    rest = items[starts[query.after] :]
    page = rest[: query.limit]
    ends = {"first_id": page[0].id if page else None, "last_id": page[-1].id if page else None}
    data = [orjson.Fragment(item.data) for item in page]
    return {"object": "list", "data": data, **ends, "has_more": len(rest) > len(page)}


ROUTES = [
    OPENAI.post(under_v1("/responses"), respond, ResponseRequest, ModelResponse, event=ResponseEvent),
    OPENAI.get(under_v1("/responses/{id}"), retrieve, ModelResponse),
    Route(OPENAI, "DELETE", under_v1("/responses/{id}"), delete, response=DeletedResponse),
    OPENAI.get(under_v1("/responses/{id}/input_items"), list_input, ItemList),
]
