"""Every dialect's routes."""

from kserve_llm.api import adapters
from kserve_llm.api.anthropic import routes as anthropic
from kserve_llm.api.http.routing import Route
from kserve_llm.api.openai import routes as openai
from kserve_llm.api.playground import routes as playground
from kserve_llm.api.tgi import routes as tgi
from kserve_llm.api.v2 import routes as v2

ROUTES: list[Route] = [*v2.ROUTES, *adapters.ROUTES, *openai.ROUTES, *anthropic.ROUTES, *tgi.ROUTES, *playground.ROUTES]
