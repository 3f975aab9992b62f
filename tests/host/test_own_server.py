"""LLMModel inside a stock ModelServer, beside other models."""

import subprocess
import sys
import textwrap

import httpx
import pytest

from tests.api.v2.kit import connect, generate
from tests.support.server import ROOT, serve

# It never calls `mount`. Its models: two of ours, and one of its own that asks one of ours.
PROGRAM = """
import kserve, sys
from kserve.model_server import app
from starlette.responses import Response
from kserve_llm import LLMModel

class Relay(kserve.Model):
    async def predict(self, payload, headers=None):
        if not isinstance(payload, kserve.InferRequest):
            raise OSError("cannot open /private/file")
        return await first.predict(payload)

    def stop(self):
        print("relay stopped", flush=True)

@app.middleware("http")
async def own_check(request, call_next):
    return Response(status_code=418) if "x-refuse" in request.headers else await call_next(request)

class Habit(LLMModel):
    async def preprocess(self, payload, headers=None):
        return payload

    async def predict(self, payload, headers=None, response_headers=None):
        return await super().predict(payload)

    def postprocess(self, result, headers=None):
        return result

folder = sys.argv[sys.argv.index("--model_id") + 1]
first = LLMModel("tiny", folder, kv_cache_size="8Mi")
second = Habit("second", folder, kv_cache_size="8Mi", max_body_size="64Ki")
relay = Relay("relay")
relay.ready = True
kserve.ModelServer().start([relay, first, second])
"""
GREEDY = {"temperature": 0, "max_tokens": 4}


def test_the_example(tiny_model):
    program, env = [ROOT / "examples/own_model_server.py"], {"PYTHONPATH": str(ROOT)}
    with serve(tiny_model, program=program, env=env) as server, connect(server) as client:
        asked = {"logit_bias": {"300": 100}, "max_tokens": 9, "ignore_eos": True, "details": True}
        for processors, distinct in (([], 1), (["NoRepeats"], 9)):
            tokens = generate(client, logits_processors=processors, **asked)["details"]["logprobs"]
            assert len({token["id"] for token in tokens}) == distinct
        words = client.post(f"{server.url}/v1/models/words:predict", json={"instances": ["a b c"]})
        assert words.json() == {"predictions": [3]}


async def test_the_model_mounts_itself_and_leaves_the_others_their_routes(tiny_model):
    import grpc
    import kserve

    with serve(tiny_model, program=["-c", PROGRAM]) as server, httpx.Client(base_url=server.url, timeout=120) as client:
        replies = [
            client.post(f"/v2/models/{name}/generate", json={"text_input": "hello", **GREEDY}).json()
            for name in ("tiny", "second")
        ]
        assert [reply["model_name"] for reply in replies] == ["tiny", "second"]
        first, second, third = [line for line in server.log().splitlines() if "routes do not call" in line]
        assert "Habit.preprocess: to change prompts, use `chat_template`" in first
        assert "Habit.predict: to change what is generated" in second
        assert "Habit.postprocess: to change replies, use `logits_processors`" in third
        assert client.post("/generate", json={"inputs": "a"}, headers={"x-refuse": "1"}).status_code == 418
        assert client.get("/v1/models").json()["models"] == ["tiny", "second", "relay"]
        assert client.get("/v1/models/relay").json() == client.get("/v2/models/relay/ready").json()
        assert client.get("/v2/models/relay").json()["platform"] == ""

        tensor = {"name": "text_input", "shape": [1], "datatype": "BYTES", "data": ["hello"]}
        relayed = client.post("/v2/models/relay/infer", json={"inputs": [tensor], "parameters": GREEDY})
        assert relayed.is_success, server.log()
        assert relayed.json()["outputs"][0]["data"] == [replies[0]["text_output"]]
        async with kserve.InferenceGRPCClient(server.grpc, timeout=120) as other:
            request = kserve.InferRequest("relay", [kserve.InferInput(**tensor)], parameters=GREEDY)
            assert (await other.infer(request)).outputs[0].as_numpy()[0].decode() == replies[0]["text_output"]
            with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
                await other.infer(kserve.InferRequest("nobody", request.inputs))

        # A refusal counts against the model that was asked, whether its body, its range or its tensors were wrong.
        for path, body in [
            ("/v2/models/second/generate", {"text_input": 1}),
            ("/v1/completions", {"model": "second", "prompt": {}}),
            ("/v1/responses", {"model": "second", "input": "a", "top_p": 2}),
            ("/generate", {"model": "second", "inputs": "a", "parameters": {"top_p": 2}}),
        ]:
            assert client.post(path, json=body).is_client_error
        async with kserve.InferenceGRPCClient(server.grpc, timeout=120) as other:
            with pytest.raises(grpc.RpcError, match="INVALID_ARGUMENT"):
                await other.infer(kserve.InferRequest("second", request.inputs, parameters={"top_k": -5}))
        series = 'kserve_llm_errors_total{{error_type="validation",model_name="{}"'
        assert [server.metric(series.format(name)) for name in ("tiny", "second")] == [0, 5]
        assert client.post("/generate", content=" " * 70_000).status_code == 413  # the second model's limit

        assert client.post("/v2/models/relay/infer", json={"inputs": 1}).json().keys() == {"error", "error_type"}
        broken = client.post("/v1/models/relay:predict", json={"instances": []})
        assert (broken.status_code, "/private" in broken.text) == (500, False)
        assert client.post("/v2/repository/models/second/unload").status_code == 403
        server.process.terminate()
        assert server.process.wait(120) == 0
        assert "relay stopped" in server.log()


@pytest.mark.parametrize("guard", ["variable", "api_key_file", "max_body_size"])
async def test_a_model_that_no_server_guards_does_not_start(tmp_path, monkeypatch, guard):
    from kserve_llm import LLMModel
    from kserve_llm.errors import StartupError

    (keys := tmp_path / "keys").write_text("secret")
    if guard == "variable":
        monkeypatch.setenv("KSERVE_LLM_API_KEYS", "secret")
    settings = {"api_key_file": {"api_key_file": str(keys)}, "max_body_size": {"max_body_size": 100}}.get(guard, {})
    model = LLMModel("unguarded", tmp_path, **settings)
    model.start()
    with pytest.raises(StartupError, match="has API keys or limits, but no server that enforces them"):
        await model.start_engine()


@pytest.mark.parametrize("way", ["register_model", "a subclass's own register_model"])
def test_a_server_is_mounted_however_it_takes_the_model(tmp_path, way):
    import kserve

    from kserve_llm import LLMModel

    class OwnRegistry(kserve.ModelServer):
        def register_model(self, model, name=None):
            self.registered_models.update(model, name)

    model = LLMModel("taken", tmp_path)
    model.engine = False  # nothing is to load
    if way == "register_model":
        (server := kserve.ModelServer()).register_model(model)
    else:
        (server := OwnRegistry())._register_and_check_atleast_one_model_is_ready([model])  # the first step of `start`
    assert server.registered_models.get_model("taken") is model
    assert type(server._serve).__module__ == "kserve_llm.host.server"


def test_the_package_imports_lazily():
    program = """
        import sys, kserve_llm
        assert kserve_llm.FinishReason.LENGTH == "length" and kserve_llm.LogitsProcessor
        assert not {"torch", "kserve"} & sys.modules.keys()
        assert issubclass(kserve_llm.LLMModel, sys.modules["kserve"].Model) and kserve_llm.mount
        assert "torch" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(program)], check=True, cwd=ROOT)
