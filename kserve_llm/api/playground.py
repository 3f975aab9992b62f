"""GET /playground: one static page, which calls the OpenAI routes."""

import base64
import functools
import hashlib
import re
from importlib import resources

from starlette.responses import HTMLResponse

from kserve_llm.api.http.routing import Call
from kserve_llm.api.openai.replies import OPENAI
from kserve_llm.errors import NotFound


@functools.cache
def _page() -> tuple[str, str]:
    """The page, and a policy under which only its own script and style apply, and only this server is reached."""
    html = resources.files(__package__).joinpath("playground.html").read_text("utf-8")
    own = [
        f"{tag}-src 'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
        for tag, text in re.findall(r"<(script|style)>(.*?)</\1>", html, re.DOTALL)
    ]
    closed = [f"{name} 'none'" for name in ("default-src", "base-uri", "form-action", "frame-ancestors")]
    return html, "; ".join([*closed, *own, "connect-src 'self'", "img-src data:", "require-trusted-types-for 'script'"])


async def _playground(call: Call) -> HTMLResponse:
    """A page to try the model."""
    if not call.catalog.config.playground:
        raise NotFound("the playground is turned off")
    html, policy = _page()
    headers = {"Content-Security-Policy": policy, "X-Content-Type-Options": "nosniff", "Cache-Control": "no-cache"}
    return HTMLResponse(html, headers=headers)


ROUTES = [OPENAI.get(["/playground"], _playground)]
