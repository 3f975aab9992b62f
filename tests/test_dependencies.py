"""pyproject.toml declares what the package imports, with bounds that hold the versions that were tested."""

import ast
import sys
import tomllib

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.shared import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = [line for name in ("storage", "tracing") for line in PROJECT["optional-dependencies"][name]]
DISTRIBUTIONS = {"google": "protobuf", "grpc": "grpcio", "PIL": "pillow", "opentelemetry": "opentelemetry-sdk"}
DISTRIBUTIONS["yaml"] = "pyyaml"
DISTRIBUTIONS["grpc_health"] = "grpcio-health-checking"
DISTRIBUTIONS["pydantic_core"] = "pydantic"  # which names its exact version
FROM_TORCH = {"triton"}  # each CUDA build of torch names its own
REACHED_THROUGH_TRANSFORMERS = {"tiktoken"}  # by the tokenizers that come as a checkpoint's own code


def names(requirements):
    return {canonicalize_name(Requirement(line).name) for line in requirements}


def imported(nodes_of):
    modules = set()
    for path in (ROOT / "kserve_llm").rglob("*.py"):
        for node in nodes_of(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                modules |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                modules.add(node.module)
    packages = {module.partition(".")[0] for module in modules} - sys.stdlib_module_names - {"kserve_llm"}
    return {canonicalize_name(DISTRIBUTIONS.get(package, package)) for package in packages} - FROM_TORCH


def test_what_is_imported_is_declared():
    assert imported(ast.walk) - names([*PROJECT["dependencies"], *EXTRAS]) == set()
    assert imported(lambda module: module.body) & names(EXTRAS) == set(), "an extra is imported only where it is used"


def test_what_is_declared_is_imported():
    assert names(PROJECT["dependencies"]) - imported(ast.walk) <= REACHED_THROUGH_TRANSFORMERS


def test_both_bounds_of_each_dependency_hold_the_tested_version():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    tested = dict(line.split("==") for line in lines if not line.startswith("#"))
    for requirement in map(Requirement, PROJECT["dependencies"]):
        assert {bound.operator for bound in requirement.specifier} == {">=", "<"}, requirement
        assert tested[requirement.name] in requirement.specifier, requirement
