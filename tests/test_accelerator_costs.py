"""The reader of compiled programs, and the budgets that CI holds the clippers to."""

import dataclasses
import types

import pytest

from benchmarks.accelerators.costs import Cost, cost
from benchmarks.accelerators.rivals import RIVALS

PROGRAM = """\
%sliced (p: f32[4,100]) -> f32[1,100] {
  %p = f32[4,100]{1,0} parameter(0)
  ROOT %row = f32[1,100]{1,0} slice(%p), slice={[0:1], [0:100]}
}

%body (x: bf16[10]) -> bf16[10] {
  %x = bf16[10]{0} parameter(0)
  ROOT %sum = bf16[10]{0} all-reduce(%x), backend_config={"estimated_cycles":"7"}
}

ENTRY %main (a: f32[4,100], b: bf16[10]) -> bf16[10] {
  %a = f32[4,100]{1,0} parameter(0)
  %b = bf16[10]{0} parameter(1)
  %first = f32[1,100]{1,0} fusion(%a), calls=%sliced, config={"estimated_cycles":"50"}
  ROOT %loop = bf16[10]{0} while(%b), body=%body, config={"known_trip_count":{"n":"3"}}
}
"""


@pytest.mark.parametrize(
    ("platform", "work"), [("gpu", 2 * 400 + 3 * 2 * 20), ("tpu", 50 + 3 * 7)]
)
def test_slices_and_loops_are_counted_as_they_run(platform, work):
    compiled = types.SimpleNamespace(
        as_text=lambda: PROGRAM,
        memory_analysis=lambda: types.SimpleNamespace(temp_size_in_bytes=9),
    )
    assert cost(compiled, platform, loops=99) == Cost(work, 4, 9, 3)


def test_an_asynchronous_fusion_costs_what_a_plain_one_does():
    started = "((f32[4,100]), f32[1,100], u32[]) fusion-start("
    compiled = types.SimpleNamespace(
        as_text=lambda: PROGRAM.replace("f32[1,100]{1,0} fusion(", started),
        memory_analysis=lambda: types.SimpleNamespace(temp_size_in_bytes=9),
    )
    assert cost(compiled, "gpu", loops=99).work == 2 * 400 + 3 * 2 * 20


@pytest.mark.parametrize("field", ["work", "kernels", "temporaries", "collectives"])
def test_each_budget_can_be_exceeded(field):
    theirs = Cost(work=100, kernels=100, temporaries=100, collectives=100)
    ours = dataclasses.replace(theirs, **{field: 103})
    assert RIVALS["global"].excesses(theirs, theirs, "H100", gradient=100) == []
    assert RIVALS["global"].excesses(ours, theirs, "H100", gradient=100) == [field]
