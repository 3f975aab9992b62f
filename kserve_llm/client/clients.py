"""The two clients. They only move bytes: `protocol` holds the logic."""

from collections.abc import AsyncGenerator, Generator
from typing import Any, Self, TypeVar, Unpack, overload

import httpx

from kserve_llm.client import protocol
from kserve_llm.client.schemas import Event, Model, Parameters, Reply

T = TypeVar("T")


class Client:
    """A client for one model or adapter, by default the server's model. `options` go to httpx."""

    def __init__(
        self,
        url: str,
        model: str | None = None,
        *,
        api_key: str | None = None,
        timeout: float | None = 600,
        **options: Any,
    ) -> None:
        self.model = model
        self._http = httpx.Client(**protocol.http_options(url, api_key, timeout, options))

    def generate(self, prompt: str, **parameters: Unpack[Parameters]) -> Reply:
        """Continue the prompt. No chat template is applied."""
        return self._send(protocol.generate(self.model, prompt, parameters))

    def stream(self, prompt: str, **parameters: Unpack[Parameters]) -> Generator[Event, None, None]:
        """Yield an event for each token. Closing the generator stops the server's work."""
        stream = protocol.Stream(self.model, prompt, parameters)
        with protocol.own_errors(), self._http.stream("POST", stream.path, json=stream.body) as response:
            if not response.is_success:
                response.read()
            for line in protocol.checked(response).iter_lines():
                if event := stream.read(line, response):
                    yield event
            stream.end(response)

    @overload
    def parse(self, prompt: str, output_type: type[T], **parameters: Unpack[Parameters]) -> T: ...
    @overload
    def parse(self, prompt: str, output_type: object, **parameters: Unpack[Parameters]) -> Any: ...
    def parse(self, prompt: str, output_type: object, **parameters: Unpack[Parameters]) -> Any:
        """Generate a value of a type that pydantic knows, an outlines type, or a JSON Schema."""
        return self._send(protocol.parse(self.model, prompt, output_type, parameters))

    def ready(self) -> bool:
        """False while the server loads or drains."""
        return self._send(protocol.ready())

    def models(self) -> list[Model]:
        """The base model, and each version of each adapter."""
        return self._send(protocol.models())

    def load_adapter(self, name: str) -> None:
        """Bring an adapter into memory ahead of its first request."""
        self._send(protocol.adapter(name, "load"))

    def unload_adapter(self, name: str) -> None:
        """Take an adapter out of memory."""
        self._send(protocol.adapter(name, "unload"))

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _send(self, exchange: protocol.Exchange[T]) -> T:
        with protocol.own_errors():
            return exchange.read(self._http.request(exchange.method, exchange.path, json=exchange.body))


class AsyncClient:
    """`Client`, for asyncio. Cancelling a call stops the server's work."""

    def __init__(
        self,
        url: str,
        model: str | None = None,
        *,
        api_key: str | None = None,
        timeout: float | None = 600,
        **options: Any,
    ) -> None:
        self.model = model
        self._http = httpx.AsyncClient(**protocol.http_options(url, api_key, timeout, options))

    async def generate(self, prompt: str, **parameters: Unpack[Parameters]) -> Reply:
        return await self._send(protocol.generate(self.model, prompt, parameters))

    async def stream(self, prompt: str, **parameters: Unpack[Parameters]) -> AsyncGenerator[Event, None]:
        stream = protocol.Stream(self.model, prompt, parameters)
        with protocol.own_errors():
            async with self._http.stream("POST", stream.path, json=stream.body) as response:
                if not response.is_success:
                    await response.aread()
                async for line in protocol.checked(response).aiter_lines():
                    if event := stream.read(line, response):
                        yield event
                stream.end(response)

    @overload
    async def parse(self, prompt: str, output_type: type[T], **parameters: Unpack[Parameters]) -> T: ...
    @overload
    async def parse(self, prompt: str, output_type: object, **parameters: Unpack[Parameters]) -> Any: ...
    async def parse(self, prompt: str, output_type: object, **parameters: Unpack[Parameters]) -> Any:
        return await self._send(protocol.parse(self.model, prompt, output_type, parameters))

    async def ready(self) -> bool:
        return await self._send(protocol.ready())

    async def models(self) -> list[Model]:
        return await self._send(protocol.models())

    async def load_adapter(self, name: str) -> None:
        await self._send(protocol.adapter(name, "load"))

    async def unload_adapter(self, name: str) -> None:
        await self._send(protocol.adapter(name, "unload"))

    async def close(self) -> None:
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _send(self, exchange: protocol.Exchange[T]) -> T:
        with protocol.own_errors():
            return exchange.read(await self._http.request(exchange.method, exchange.path, json=exchange.body))
