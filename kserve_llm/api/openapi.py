"""OpenAPI documents, made from the route table. `python -m kserve_llm.api.openapi FOLDER` writes one a dialect."""

import json
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from types import NoneType
from typing import Any, get_args

from pydantic import TypeAdapter
from starlette.routing import compile_path

from kserve_llm.api.http.routing import Route
from kserve_llm.api.routes import ROUTES

_PATH_PARAMETERS = {
    "name": "The name of a model, or of an adapter.",
    "version": "The version of that model or adapter.",
    "id": "The id of a stored response.",
    "tenant": "Predibase's tenant. Any is accepted.",
}


def _error(route: Route) -> Any:
    return route.error or route.dialect.error_schema


def document(title: str, routes: Sequence[Route]) -> dict[str, Any]:
    kinds = [kind for route in routes for kind in (route.request, route.response, route.event, _error(route)) if kind]
    found, definitions = TypeAdapter.json_schemas(
        [(repr(kind), "validation", TypeAdapter(kind)) for kind in dict.fromkeys(kinds)],
        ref_template="#/components/schemas/{model}",
    )

    if all(route.dialect.lenient for route in routes):
        for schema in definitions.get("$defs", {}).values():
            schema.pop("additionalProperties", None)

    def content(kind: Any) -> dict[str, Any]:
        if kind is None:
            return {}
        return {"text/plain" if kind is str else "application/json": {"schema": found[repr(kind), "validation"]}}

    def events(route: Route) -> dict[str, Any]:
        if route.event is None:
            return {}
        either = [found[repr(kind), "validation"] for kind in (route.event, route.dialect.error_schema)]
        data: Any = {"type": "string", "contentMediaType": "application/json", "contentSchema": {"anyOf": either}}
        if route.ends_with_done:
            data = {"if": {"const": "[DONE]"}, "else": data}
        return {"text/event-stream": {"schema": {"type": "object", "required": ["data"], "properties": {"data": data}}}}

    paths: dict[str, dict[str, Any]] = {}
    for route in routes:
        answers = content(route.response) | events(route)
        stream = " In a stream, the schema is that of each event." if route.event else ""
        responses = {"200": {"description": f"Success.{stream}"} | ({"content": answers} if answers else {})}
        responses["default"] = {"description": "A refusal or a failure.", "content": content(_error(route))}
        summary = (route.handler.__doc__ or "").partition("\n")[0].removesuffix(".")
        for path in route.paths:
            _, template, names = compile_path(path)
            operation_id = re.sub(r"\W+", "_", route.method.lower() + template).strip("_")
            operation: dict[str, Any] = {"operationId": operation_id, "summary": summary}
            if names:
                shared = {"in": "path", "required": True, "schema": {"type": "string"}}
                operation["parameters"] = [{"name": n, "description": _PATH_PARAMETERS[n], **shared} for n in names]
            if route.request is not None:
                required = NoneType not in get_args(route.request)
                operation["requestBody"] = {"required": required, "content": content(route.request)}
            paths.setdefault(template, {})[route.method.lower()] = operation | {"responses": responses}
    return {
        "openapi": "3.1.0",
        "info": {"title": title, "version": "1"},
        "security": [{}, {"apiKey": []}],
        "paths": paths,
        "components": {
            "schemas": definitions.get("$defs", {}),
            "securitySchemes": {"apiKey": {"type": "http", "scheme": "bearer"}},
        },
    }


def files() -> dict[str, str]:
    """The text of each file in openapi/, by name."""
    return {
        f"{name}.json": json.dumps(document(f"kserve-llm: {name}", routes), indent=1) + "\n"
        for name in dict.fromkeys(route.dialect.name for route in ROUTES)
        if (routes := [route for route in ROUTES if route.dialect.name == name])
    }


if __name__ == "__main__":
    for name, text in files().items():
        Path(sys.argv[1], name).write_text(text)
