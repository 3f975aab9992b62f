"""Imports run one way, and the engine needs no web stack."""

import ast
import subprocess
import sys

from tests.support.shared import ROOT

PACKAGE = ROOT / "kserve_llm"
SHARED = {"config", "errors", "types"}
MAY_IMPORT = {
    **dict.fromkeys(SHARED, SHARED),
    "kernels": SHARED,
    "runtime": SHARED | {"kernels"},
    "sampling": SHARED | {"kernels"},
    "engine": SHARED | {"kernels", "runtime", "sampling"},
    "service": SHARED | {"kernels", "runtime", "sampling", "engine"},
    "api": SHARED | {"service"},
    "client": {"types"},
}
WEB_STACK = ["kserve", "fastapi", "starlette", "pydantic", "orjson", "outlines", "llguidance", "prometheus_client"]


def modules(layer):
    paths = [*PACKAGE.glob(f"{layer}.py"), *PACKAGE.glob(f"{layer}/**/*.py")]
    assert paths
    return {".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path for path in paths}


def layers_imported_by(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = [(prefix + alias.name).split(".") for alias in node.names]
            yield from (name[1] for name in names if name[0] == "kserve_llm" and len(name) > 1)


def test_each_layer_imports_only_those_below_it():
    wrong = [
        f"{name} imports {other}"
        for layer, allowed in MAY_IMPORT.items()
        for name, path in modules(layer).items()
        for other in layers_imported_by(path)
        if other not in allowed | {layer, "__version__"}
    ]
    assert wrong == []


def test_the_engine_and_all_below_it_import_without_the_web_stack():
    names = [name for layer in ("engine", "sampling", "runtime", "kernels") for name in modules(layer)]
    if sys.platform != "linux":
        names = [name for name in names if ".cuda" not in name]  # Triton is for Linux only
    script = f"import sys; sys.modules.update(dict.fromkeys({WEB_STACK})); import {', '.join(names)}"
    result = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
