"""Imports run one way, and the engine needs no web stack."""

import ast
import graphlib
import subprocess
import sys

from tests.support.shared import ROOT

PACKAGE = ROOT / "kserve_llm"
# The files at the top of the package hold plain data, which every layer may use.
SHARED = {path.stem for path in PACKAGE.glob("*.py")} - {"__init__", "__main__"}
LEAVES = SHARED | {"storage", "system"}
MAY_IMPORT = {
    **dict.fromkeys(LEAVES, SHARED),
    "kernels": LEAVES,
    "sampling": LEAVES | {"kernels", "runtime"},
    "models": LEAVES | {"kernels"},
    "runtime": LEAVES | {"kernels", "models"},
    "engine": LEAVES | {"kernels", "models", "runtime", "sampling"},
    "service": LEAVES | {"sampling", "engine"},
    "api": LEAVES | {"service"},
    "host": LEAVES | {"sampling", "service", "api"},
    "client": {"types"},
}
WEB_STACK = ["kserve", "fastapi", "starlette", "pydantic", "orjson", "outlines", "llguidance", "prometheus_client"]


def modules(*layers):
    paths = [path for layer in layers for path in (*PACKAGE.glob(f"{layer}.py"), *PACKAGE.glob(f"{layer}/**/*.py"))]
    assert paths
    return {".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path for path in paths}


MODULES = modules(*MAY_IMPORT)


def imported_by(path):
    """The package's modules that a file imports anywhere, even in a function or for types alone."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in MODULES)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            if node.module.partition(".")[0] == "kserve_llm":
                names = (f"{node.module}.{alias.name}" for alias in node.names)
                yield from (name if name in MODULES else node.module for name in names)


def assert_imports_without(packages, names):
    script = f"import sys; sys.modules.update(dict.fromkeys({packages})); import {', '.join(names)}"
    result = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_every_folder_is_a_layer_with_rules():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} == MAY_IMPORT.keys() - SHARED


def test_each_layer_imports_only_those_below_it():
    wrong = [
        f"{name} imports {other}"
        for layer, allowed in MAY_IMPORT.items()
        for name, path in modules(layer).items()
        for other in imported_by(path)
        if other.split(".")[1] not in allowed | {layer}
    ]
    assert wrong == []


def test_no_modules_import_each_other_in_a_circle():
    graph = {name: set(imported_by(path)) - {name} for name, path in MODULES.items()}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == MODULES.keys()


def test_the_engine_and_all_below_it_import_without_the_web_stack():
    names = modules("engine", "sampling", "runtime", "models", "kernels")
    assert_imports_without(WEB_STACK, [name for name in names if sys.platform == "linux" or ".cuda" not in name])


def test_the_leaves_import_without_torch():
    assert_imports_without([*WEB_STACK, "torch", "transformers"], modules(*LEAVES))
