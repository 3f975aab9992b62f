"""The file that an image's URL stands for. A fault raises `ValueError`, whose message continues "an image that"."""

import asyncio
import base64
import logging
import re

import httpx

from kserve_llm.config import Config
from kserve_llm.errors import StartupError, excerpt

_SECONDS, _MAX_REDIRECTS, _MAX_URL_LENGTH = 20, 5, 16384
_HEADERS = {"accept": "image/jpeg, image/png, image/webp, image/gif", "accept-encoding": "identity"}
_HEADERS |= {"user-agent": "kserve-llm"}
_HOST = re.compile(r"((\*\.)?[\w-]+(\.[\w-]+)*|\[[0-9a-f:.]+\])(:\d+)?", re.ASCII)
# All that a URL escapes of base64. urllib's `unquote` takes 200 bytes for each percent sign, so gigabytes for a body.
_ESCAPES = {form % ord(character): character for character in "+/= \r\n" for form in ("%%%02X", "%%%02x")}


def is_data_url(url: str) -> bool:
    return url[:5].lower() == "data:"


class ImageFetcher:
    """Reads data URLs, and fetches others from the hosts of --allow_image_hosts. `room` is the most bytes to take."""

    def __init__(self, config: Config) -> None:
        self._hosts = [host.lower() for host in config.allow_image_hosts]
        for host in self._hosts:
            if not _HOST.fullmatch(host):
                forms = "example.com, *.example.com or example.com:8080"
                raise StartupError(f"--allow_image_hosts takes hosts, such as {forms}, got {host!r}")
        self._too_large = f"brings the request's images to more than {config.max_image_bytes} bytes (--max_image_bytes)"
        if self._hosts:
            self._tls = httpx.create_ssl_context()
            logging.getLogger("httpx").setLevel(logging.WARNING)  # it logs each URL, which may hold a signature

    def read_data(self, url: str, room: int) -> bytes:
        header, _, data = url.partition(",")
        if not header.rstrip().lower().endswith(";base64"):
            raise ValueError("must be in base64, as data:image/png;base64,...")
        for escape, character in _ESCAPES.items() if "%" in data else ():
            data = data.replace(escape, character)
        if "%" in data:
            raise ValueError("is corrupt: its base64 holds a stray %")
        try:  # some encoders leave out the padding, or use the alphabet for URLs
            file = base64.b64decode(data.encode() + b"==", altchars=b"-_")
        except ValueError:
            raise ValueError("is corrupt: its base64 is cut short") from None
        if len(file) > room:
            raise ValueError(self._too_large)
        return file

    async def download(self, url: str, room: int) -> bytes:
        if len(url) > _MAX_URL_LENGTH or not url[:8].lower().startswith(("http://", "https://")):
            raise ValueError(f"must have a data: URL, or an http or https URL of at most {_MAX_URL_LENGTH} characters")
        try:
            self._check(httpx.URL(url), "is on")
            # A client for each image, so that no cookie passes from one request to another.
            async with (
                asyncio.timeout(_SECONDS),
                httpx.AsyncClient(verify=self._tls, headers=_HEADERS, timeout=None) as client,
            ):
                return await self._follow(client, client.build_request("GET", url), room)
        except TimeoutError:
            raise ValueError(f"took more than {_SECONDS} s to fetch") from None
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            raise ValueError(f"could not be fetched: {type(error).__name__}") from None

    async def _follow(self, client: httpx.AsyncClient, request: httpx.Request, room: int) -> bytes:
        """httpx would follow redirects itself, but reads each one's body, however long."""
        for _ in range(1 + _MAX_REDIRECTS):
            response = await client.send(request, stream=True)
            try:
                if response.next_request is None:
                    return await self._body(response, room)
            finally:
                await response.aclose()
            request = response.next_request
            self._check(request.url, "is redirected to")
        raise ValueError(f"is redirected more than {_MAX_REDIRECTS} times")

    async def _body(self, response: httpx.Response, room: int) -> bytes:
        if response.status_code != 200:
            raise ValueError(f"could not be fetched: its host answered {response.status_code}")
        file = bytearray()
        async for piece in response.aiter_raw():
            file += piece
            if len(file) > room:
                raise ValueError(self._too_large)
        return bytes(file)

    def _check(self, url: httpx.URL, verb: str) -> None:
        host = url.netloc.decode().lower()  # it has a port only where that is not the scheme's own
        names = {host, host if url.port else f"{host}:{443 if url.scheme == 'https' else 80}"}
        for name in names if url.scheme in ("http", "https") else ():
            if any(name.endswith(each[1:]) if each.startswith("*") else name == each for each in self._hosts):
                return
        raise ValueError(f"{verb} the host {excerpt(host)}, which --allow_image_hosts does not allow: send a data: URL")
