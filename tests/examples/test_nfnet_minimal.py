"""The files that a reader copies."""

import ast
from pathlib import Path

import pytest

from examples import nfnet_minimal
from examples.nfnet import model
from tests.examples.nfnet_helpers import TINY_MODEL

pytestmark = pytest.mark.usefixtures("shared_compiler")


def test_the_minimal_example_learns(capsys):
    accuracy, report = nfnet_minimal.train(TINY_MODEL, 60, batch_size=64, peak_rate=2)
    assert accuracy > 0.5
    assert "mask=oc.select(exclude=[" in str(report)
    assert "60/60" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("module", "expected"), [(model, []), (nfnet_minimal, ["examples.nfnet.model"])]
)
def test_they_need_nothing_else_from_the_examples(module, expected):
    names = []
    for node in ast.walk(ast.parse(Path(module.__file__).read_bytes())):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names.append("." * node.level + (node.module or ""))
    assert [name for name in names if name.startswith(("examples", "."))] == expected
