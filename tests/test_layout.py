"""Each package imports only from the packages before it."""

import ast
import re

import pytest

from tests.logs import REPOSITORY_ROOT

LAYERS = [
    "common",
    "config",
    "parsing",
    "io",
    "schema_inference",
    "datasets",
    "features",
    "models",
    "training",
    "evaluation",
    "export",
    "validation",
    "registry",
    "distributed",
    "jobs",
    "cli",
]


def iter_project_imports(directory):
    """Yield (file name, imported name) pairs, including imports inside functions."""
    for file in (REPOSITORY_ROOT / directory).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for name in (prefix + alias.name for alias in node.names):
                    if name.startswith(("pipeline", "serving")):
                        yield file.name, name


def find_forbidden_imports(directory, allowed_prefixes):
    imports = iter_project_imports(directory)
    return [(file, name) for file, name in imports if not name.startswith(tuple(allowed_prefixes))]


@pytest.mark.parametrize("layer", LAYERS)
def test_a_package_imports_only_from_earlier_layers(layer):
    allowed = [f"pipeline.{name}." for name in LAYERS[: LAYERS.index(layer) + 1]]
    assert not find_forbidden_imports(f"pipeline/{layer}", allowed)


def test_every_package_is_a_layer():
    packages = {file.parent.name for file in REPOSITORY_ROOT.glob("pipeline/*/__init__.py")}
    assert packages == set(LAYERS)


def test_the_registry_imports_no_checks():
    check_modules = "pipeline.validation.", "pipeline.common.checks."
    imports = iter_project_imports("pipeline/registry")
    assert not [(file, name) for file, name in imports if name.startswith(check_modules)]


def test_no_test_imports_the_benchmark_of_the_gate():
    """The benchmark is evidence only as long as the gate is not fitted to its generator."""
    pattern = re.compile(r"^\s*(from|import) benchmarks\b.*\bgate\b", re.MULTILINE)
    files = (REPOSITORY_ROOT / "tests").rglob("*.py")
    assert not [file.name for file in files if pattern.search(file.read_text())]


def test_the_client_imports_only_common_config_and_parsing():
    allowed = ["serving.", "pipeline.common.", "pipeline.config.", "pipeline.parsing."]
    files = {file for file, _ in find_forbidden_imports("serving/client", allowed)}
    assert files <= {"__main__.py"}
