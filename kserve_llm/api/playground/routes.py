"""GET /playground: one static page, which calls the OpenAI routes."""

import base64
import functools
import hashlib
from importlib import resources

from starlette.responses import HTMLResponse

from kserve_llm.api.http.routing import Call
from kserve_llm.api.openai.replies import OPENAI
from kserve_llm.errors import NotFound

_INLINED = {"style": ["style.css"], "script": ["requests.js", "replies.js", "page.js"]}


@functools.cache
def _page() -> tuple[str, str]:
    """The page, and a policy under which only its own script and style apply, and only this server is reached."""
    files, own = resources.files(__package__), []
    html = files.joinpath("page.html").read_text("utf-8")
    for tag, names in _INLINED.items():
        text = "".join(files.joinpath(name).read_text("utf-8") for name in names)
        html = html.replace(f"<{tag}></{tag}>", f"<{tag}>{text}</{tag}>")
        own.append(f"{tag}-src 'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'")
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
