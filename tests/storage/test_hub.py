"""Downloads, from a small hub on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

from kserve_llm.config import EngineConfig
from kserve_llm.errors import StartupError
from kserve_llm.storage.model import fetch_model
from tests.support.shared import ROOT

COMMIT, OLDER = "c" * 40, "d" * 40
NEEDED = {
    "config.json": b"{}",
    "tokenizer.json": b"{ }",
    "chat_template.jinja": b"template",
    "model.safetensors.index.json": json.dumps({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}).encode(),
    "1.safetensors": b"one",
    "2.safetensors": b"two",
}
UNNEEDED = ["pytorch_model.bin", "consolidated.safetensors", "onnx/model.onnx", "onnx/config.json", "modeling.py"]
SPLIT_GGUF = ["Q8_0/m-00001-of-00002.gguf", "Q8_0/m-00002-of-00002.gguf"]
HEADLESS = NEEDED | {"config.json": b'{"architectures": ["BertModel"]}'}
MODULES = {"modules.json": b'[{"type": "Pooling"}]', "1_Pooling/config.json": b"{}", "2_Dense/model.safetensors": b"d"}
MODELS = {
    "org/headless": HEADLESS,
    "org/reranker": NEEDED | {"modules.json": b'[{"type": "Transformer"}]'},
    "org/good": NEEDED | {name: name.encode() for name in UNNEEDED},
    "org/embedder": HEADLESS | MODULES,
    "org/gated": NEEDED,
    "org/pickled": {"config.json": b"{}", "pytorch_model.bin": b"pickle"},
    "org/empty": {"README.md": b"text"},
    "org/one-GGUF": {"one.gguf": b"one", "mmproj-f16.gguf": b"vision", "config.json": b"{}"},
    "org/many-GGUF": {name: name.encode() for name in ["m[1].Q4_K_M.gguf", "m.Q4_K_S.gguf", *SPLIT_GGUF]},
    "org/both": NEEDED | {"both-Q4_0.gguf": b"gguf"},
}
FETCH = """
import atexit, json, shutil, sys
from kserve_llm.config import EngineConfig
from kserve_llm.errors import StartupError
from kserve_llm.storage.model import fetch_model
for settings in json.loads(sys.argv[1]):
    try:
        print(fetch_model(EngineConfig(**settings)))
    except StartupError as error:
        print(error)
atexit.unregister(shutil.rmtree)  # the test reads the mirrors
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        self.server.paths.append(path)
        owner, name, action, revision, file = [*path.removeprefix("/api/models")[1:].split("/", 4), "", "", "", ""][:5]
        files = MODELS.get(f"{owner}/{name}")
        self.commit = OLDER if revision == OLDER else COMMIT
        if files and revision == OLDER:
            files = {name: content + b" " for name, content in files.items()}
        if files is None:
            self.reply(b"{}", 404, "RepoNotFound")
        elif revision not in ("", "main", COMMIT, OLDER):
            self.reply(b"{}", 404, "RevisionNotFound")
        elif action == "tree":
            tree = [{"type": "file", "path": k, "size": len(v), "oid": digest(v)} for k, v in files.items()]
            self.reply(json.dumps(tree).encode())
        elif action != "resolve":
            siblings = [{"rfilename": each} for each in files]
            self.reply(json.dumps({"id": f"{owner}/{name}", "sha": self.commit, "siblings": siblings}).encode())
        elif name == "gated":
            self.reply(b"{}", 403, "GatedRepo")
        elif file not in files:
            self.reply(b"{}", 404, "EntryNotFound")
        else:
            self.reply(files[file])

    do_HEAD = do_GET

    def reply(self, body, status=200, error=""):
        self.send_response(status)
        headers = {
            "Content-Length": len(body),
            "X-Repo-Commit": self.commit,
            "ETag": digest(body),
            "X-Error-Code": error,
        }
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def digest(content):
    return hashlib.sha1(content).hexdigest()


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:

        def fetch(*settings, **env):
            env |= {key: value for key, value in os.environ.items() if not key.startswith(("HF_", "HUGGING"))}
            env |= {"HF_HOME": str(tmp_path), "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "no_proxy": "*"}
            env["TMPDIR"] = str(tmp_path)
            command = [sys.executable, "-c", FETCH, json.dumps(settings)]
            return subprocess.check_output(command, cwd=ROOT, env=env, text=True).splitlines()

        server.paths, server.fetch = [], fetch
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_only_what_is_needed_is_downloaded_and_only_once(hub):
    (folder,) = hub.fetch({"model_id": "org/good"})
    assert {file.name: file.read_bytes() for file in Path(folder).iterdir()} == NEEDED
    hub.paths.clear()
    assert hub.fetch({"model_id": "org/good"}) == [folder]
    assert not hub.paths

    (Path(folder) / "2.safetensors").unlink()
    assert hub.fetch({"model_id": "org/good"}) == [folder]
    assert (Path(folder) / "2.safetensors").read_bytes() == b"two"


def test_an_embedder_comes_with_its_modules_and_a_tokenizer_from_its_own_revision(hub):
    asked = [{"model_id": "org/embedder", "tokenizer_revision": revision} for revision in (OLDER, "unknown")]
    folder, error = hub.fetch(*asked)
    older = {name: NEEDED[name] + b" " for name in ("tokenizer.json", "chat_template.jinja")}
    assert {name: Path(folder, name).read_bytes() for name in MODELS["org/embedder"]} == MODELS["org/embedder"] | older
    assert "--tokenizer_revision" in error


def test_an_embedder_that_transformers_cached_gets_its_modules(hub):
    asked = [{"model_id": f"org/{name}"} for name in ("embedder", "headless", "reranker")]
    folders = hub.fetch(*asked)
    for name in MODULES:
        Path(folders[0], name).unlink()
    assert hub.fetch(*asked, HF_HUB_OFFLINE="1") == hub.fetch(*asked) == folders
    assert {name: Path(folders[0], name).read_bytes() for name in MODULES} == MODULES
    hub.paths.clear()
    assert hub.fetch(*asked) == folders
    assert not hub.paths


def test_only_the_chosen_gguf_is_downloaded_and_only_once(hub):
    choices = [("one-GGUF", None), ("many-GGUF", "q4_k_m"), ("many-GGUF", "Q8_0"), ("both", "Q4_0")]
    settings = [{"model_id": f"org/{name}", "gguf_file": choice} for name, choice in choices]
    files = hub.fetch(*settings)
    chosen = ["one.gguf", "m[1].Q4_K_M.gguf", SPLIT_GGUF[0], "both-Q4_0.gguf"]
    assert [file.partition(f"{COMMIT}/")[2] for file in files] == chosen
    assert {path.partition(f"{COMMIT}/")[2] for path in hub.paths if "/resolve/" in path} == {*chosen, *SPLIT_GGUF}
    hub.paths.clear()
    assert hub.fetch(*settings[1:]) == files[1:]
    assert not hub.paths
    assert hub.fetch(*settings, HF_HUB_OFFLINE="1") == files

    Path(files[2]).with_name("m-00002-of-00002.gguf").unlink()
    again, safetensors = hub.fetch(settings[2], {"model_id": "org/both"})
    assert Path(again).with_name("m-00002-of-00002.gguf").is_file()
    assert (Path(safetensors) / "2.safetensors").is_file()


def test_a_hub_model_may_be_named_as_for_other_servers(hub):
    parts = {"model_id": "org/many-GGUF", "gguf_file": "Q8_0"}
    spellings = {
        "hf://org/good": {"model_id": "org/good"},
        f"hf://org/good:{OLDER}": {"model_id": "org/good", "model_revision": OLDER},
        "https://huggingface.co/org/good/tree/main": {"model_id": "org/good"},
        f"https://huggingface.co/org/many-GGUF/blob/main/{SPLIT_GGUF[0]}": parts,
        f"org/many-GGUF/{SPLIT_GGUF[0]}": parts,
        "org/many-GGUF:Q8_0": parts,
        "hf.co/org/many-GGUF:q8_0": parts,
        "hf.co/org/one-GGUF": {"model_id": "org/one-GGUF"},
    }
    found = hub.fetch(*({"model_id": name} for name in spellings), *spellings.values())
    assert found[: len(spellings)] == found[len(spellings) :]
    assert all(map(os.path.exists, found))


def test_each_failure_is_one_line(hub):
    cases = {
        "neither a folder nor a model on the hub": {"model_id": "org/typo"},
        "is gated": {"model_id": "org/gated"},
        "has no revision 'v9'": {"model_id": "org/good", "model_revision": "v9"},
        "--allow_pickle": {"model_id": "org/pickled"},
        "has no config.json": {"model_id": "org/empty"},
        "a name or a type: Q8_0/m-00001-of-00002.gguf, m.Q4_K_S.gguf, m[1]": {"model_id": "org/many-GGUF"},
        "org/good has no GGUF file": {"model_id": "org/good", "gguf_file": "Q4_0"},
        "names Q8_0, but --gguf_file is Q4_K_S": {"model_id": "org/many-GGUF:Q8_0", "gguf_file": "Q4_K_S"},
        "tests/storage/typo.gguf is not a folder": {"model_id": "tests/storage/typo.gguf"},
        "./org/good is not a folder": {"model_id": "./org/good"},
    }
    for message, line in zip(cases, hub.fetch(*cases.values()), strict=True):
        assert message in line
    assert not [path for path in hub.paths if path.endswith(".bin")]
    (line,) = hub.fetch({"model_id": "org/good"}, HF_HUB_OFFLINE="1")
    assert "downloading it failed" in line


def test_storage_needs_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "kserve_storage", None)
    with pytest.raises(StartupError, match=r"s3:// models need the storage extra"):
        fetch_model(EngineConfig(model_id="s3://bucket/model"))
