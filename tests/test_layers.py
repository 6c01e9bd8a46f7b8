"""Imports run one way, so the losses work with nothing but torch."""

import ast
import sys

import pytest

from tests.support import ROOT

SHARED = {f"diffusion.{path.stem}" for path in (ROOT / "diffusion").glob("*.py")}
LIGHT = {"torch", "einops", *sys.stdlib_module_names}


def imports(folder):
    for path in (ROOT / folder).glob("*.py"):
        tree = ast.parse(path.read_text(encoding="utf-8"))
        tree.body = [node for node in tree.body if not ast.unparse(node).startswith("if TYPE_CHECKING")]
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.level == 0:
                yield node.module


@pytest.mark.parametrize(
    ("folder", "allowed"),
    [
        ("diffusion", SHARED),
        ("diffusion/masked", SHARED | {"diffusion.masked"}),
        ("diffusion/gaussian", SHARED | {"diffusion.gaussian"}),
        ("models", set()),
    ],
)
def test_the_mathematics_needs_only_torch_and_einops(folder, allowed):
    outside = {".".join(name.split(".")[:2]) for name in imports(folder) if name.split(".")[0] not in LIGHT}
    assert outside <= allowed


@pytest.mark.parametrize("folder", ["data", "evaluation", "sampling", "training", "report"])
def test_config_objects_stop_at_the_commands(folder):
    assert not [
        name for name in imports(f"diffusion/{folder}") if name.startswith(("hydra", "omegaconf", "diffusion.cli"))
    ]
