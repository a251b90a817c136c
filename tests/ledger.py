"""A pytest plugin with which CI's environments share out the tests, and miss none.

`--ledger=FILE` notes there what passed and what was skipped. Afterwards,
`python -m tests.ledger FILE` fails if a skipped test passed in no other environment.
"""

import sys
from pathlib import Path

import pytest


def read(ledger, outcome):
    lines = (line.split(" ", 1) for line in ledger.read_text("utf-8").splitlines())
    return {test for noted, test in lines if noted == outcome}


class Ledger:
    def __init__(self, path):
        self.path = path

    def note(self, outcome, test):
        with self.path.open("a", encoding="utf-8") as file:
            print(outcome, test, file=file)

    def pytest_collectreport(self, report):
        if report.skipped:
            self.note("skipped", report.nodeid)

    def pytest_runtest_logreport(self, report):
        if report.skipped and "accelerator" not in report.keywords:
            self.note("skipped", report.nodeid)
        elif report.passed and report.when == "call":
            self.note("passed", report.nodeid)


def pytest_addoption(parser):
    parser.addoption("--ledger", type=Path, required=True)
    parser.addoption(
        "--remaining",
        action="store_true",
        help="leave out the tests that the ledger lists as passed",
    )


def pytest_configure(config):
    config.pluginmanager.register(Ledger(config.getoption("--ledger")))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if config.getoption("--remaining"):
        passed = read(config.getoption("--ledger"), "passed")
        config.hook.pytest_deselected(items=[x for x in items if x.nodeid in passed])
        items[:] = [item for item in items if item.nodeid not in passed]


if __name__ == "__main__":
    ledger = Path(sys.argv[1])
    passed = read(ledger, "passed")
    files = {test.split("::")[0] for test in passed}
    if missed := sorted(read(ledger, "skipped") - passed - files):
        sys.exit("\n".join(["These tests passed in no environment:", *missed]))
    print(f"{len(passed)} tests passed, each in at least one environment.")
