"""The code in the README and the manual runs, and their tables are current."""

import re
from pathlib import Path

import pytest

import optax_clip as oc
from benchmarks import differences

ROOT = Path(__file__).parents[1]
PAGES = {
    path: blocks
    for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
    if (
        blocks := re.findall(
            r"^```python\n(.*?)^```", path.read_text("utf-8"), re.M | re.S
        )
    )
}


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    namespace = {"__name__": page.stem}
    for number, block in enumerate(PAGES[page], 1):
        for package in re.findall(r"^(?:import|from) (flax|mlflow)\b", block, re.M):
            pytest.importorskip(package)
        exec(compile(block, f"{page.name}, block {number}", "exec"), namespace)


@pytest.mark.slow
def test_the_readme_shows_what_both_libraries_give():
    assert differences.table() in (ROOT / "README.md").read_text("utf-8")


def test_the_reference_lists_every_public_name():
    listed = re.findall(
        r"^::: optax_clip\.(\w+)", (ROOT / "docs/api.md").read_text(), re.M
    )
    assert sorted(listed) == oc.__all__
