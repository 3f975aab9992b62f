"""API keys, for REST and gRPC."""

import hashlib
import hmac
import os
from collections.abc import Mapping

from kserve_llm.errors import StartupError, Unauthorized
from kserve_llm.service.catalog import Catalog
from kserve_llm.storage.text import read_text

_VARIABLE = "KSERVE_LLM_API_KEYS"


class ApiKeys:
    """The valid keys. With none, every request passes. A source that is set but empty stops the start."""

    def __init__(self, catalog: Catalog) -> None:
        sources = {_VARIABLE: os.environ[_VARIABLE].replace(",", " ").split()} if _VARIABLE in os.environ else {}
        for service in catalog.services:
            if (file := service.config.api_key_file) is not None:
                lines = (line.strip() for line in read_text(file, "--api_key_file").split("\n"))
                sources[f"--api_key_file {file}"] = [line for line in lines if line and not line.startswith("#")]
        for source, keys in sources.items():
            if not keys:
                raise StartupError(f"{source} holds no key; add one, or leave it unset to serve without keys")
            if not all(key.isascii() and key.isprintable() for key in keys):
                raise StartupError(f"{source} holds a key that is not printable ASCII, which no header can carry")
        self._digests = [_digest(key) for keys in sources.values() for key in keys]

    @property
    def required(self) -> bool:
        return bool(self._digests)

    def check(self, headers: Mapping[str, str]) -> bytes:
        """Who the caller is: the digest of its key. Without keys, all callers are one."""
        if not self.required:
            return b""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = [_digest(token.strip() if scheme.lower() == "bearer" else ""), _digest(headers.get("x-api-key", ""))]
        # Digests have one length, and every pair is compared, so the time tells nothing.
        valid = [given for given in offered for known in self._digests if hmac.compare_digest(given, known)]
        if not valid:
            raise Unauthorized("a valid API key is needed, as `Authorization: Bearer <key>`", code="invalid_api_key")
        return valid[0]


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()
