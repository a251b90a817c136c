"""A pytest plugin with which CI's environments share out the tests, and miss none.

`--ledger=FILE` notes there what passed and what was skipped. Afterwards,
`python -m tests.ledger FILE` fails if a skipped test passed in no other environment.
"""

import collections
import sys
import zlib
from pathlib import Path

import pytest

# Rules and bookkeeping, which lean little on JAX and so are not repeated.
ONCE = (
    "tests/clippers/test_config.py",
    "tests/clippers/test_history.py",
    "tests/clippers/test_rule.py",
    "tests/migrate/test_migrate.py",
    "tests/monitoring/",
    "tests/test_arguments.py",
    "tests/test_patterns.py",
)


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
        "--repeat",
        choices=["each", "skipped"],
        help="of the tests that have passed, run only one case: of each function, or "
        "of each that some environment skipped",
    )


def pytest_configure(config):
    config.pluginmanager.register(Ledger(config.getoption("--ledger")))


def function_of(test):
    return test.split("[")[0]


def file_of(test):
    return test.split("::")[0]


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    ledger, repeat = config.getoption("--ledger"), config.getoption("--repeat")
    if not repeat:
        return
    passed = read(ledger, "passed")
    skipped = set(map(function_of, read(ledger, "skipped")))
    done, has_new_case = collections.defaultdict(list), set()
    for item in items:
        if item.nodeid in passed:
            done[function_of(item.nodeid)].append(item)
        else:
            has_new_case.add(function_of(item.nodeid))
    if repeat == "skipped":  # The manual's pages are no cases of one thing.
        done.pop("tests/test_docs.py::test_code_runs", None)
    for function, cases in done.items():
        if repeat == "each":
            is_due = not function.startswith(ONCE)
        else:
            is_due = skipped & {function, file_of(function)}
        if is_due and function not in has_new_case:
            # Not always the first, which tends to be the simplest clipper.
            del cases[zlib.crc32(function.encode()) % len(cases)]
    left_out = {item for cases in done.values() for item in cases}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


if __name__ == "__main__":
    ledger = Path(sys.argv[1])
    passed = read(ledger, "passed")
    files = set(map(file_of, passed))
    if missed := sorted(read(ledger, "skipped") - passed - files):
        sys.exit("\n".join(["These tests passed in no environment:", *missed]))
    print(f"{len(passed)} tests passed, each in at least one environment.")
