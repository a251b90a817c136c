"""How much more than Optax's clipper ours may cost."""

from typing import NamedTuple

from benchmarks.accelerators.costs import Cost
from benchmarks.accelerators.rivals import RIVALS
from benchmarks.accelerators.workloads import PROGRAMS, Workload

_SMS = 132


class Budget(NamedTuple):
    work: float
    """Relative to Optax's."""
    temporaries: float = 0.1
    """Beyond Optax's, as a share of the gradient's size."""


def budget(name: str, workload: Workload) -> Budget:
    """The usual budget, or a wider one where the manual lists a limit."""
    rival, program = RIVALS[name], workload.program
    is_agc = rival.baseline == "optax-agc"
    if program == "narrow":
        # Small leaves are stacked, which trades bytes for far fewer kernels.
        return Budget(1.5 if is_agc else 1.15, 0.6)
    if program == "scanned" and name in ("agc", "guarded-agc", "watched-agc"):
        # Without `stacks`, a unit has only one value for each layer.
        return Budget(1.2)
    is_guarded = name not in ("agc", "stacked-agc", "detailed-agc")
    if program == "unrolled" and is_agc and is_guarded:
        # A guard needs all gradients at once, where AGC alone frees them early.
        return Budget(rival.most_work, 0.4)
    if program not in PROGRAMS and is_agc and int(program.split("x")[0]) <= 64:
        # The norms and factors of so short columns are many, beside the values.
        return Budget(1.25, 0.6)
    is_sweep = program == "gpt2" or program not in PROGRAMS
    return Budget(1.05 if is_sweep else rival.most_work)


def excesses(
    name: str, workload: Workload, chip: str, ours: Cost, theirs: Cost
) -> list[str]:
    """The ways in which the rival `name` is over its budget."""
    most = budget(name, workload)
    spare = most.temporaries * workload.gradient_bytes()
    # Metrics cost a few kernels and a collective, which only a whole step can absorb.
    is_drop_in = RIVALS[name].is_drop_in and workload.program in ("step", "narrow")
    is_over = {
        "work": ours.work > most.work * theirs.work,
        "temporaries": ours.temporaries > theirs.temporaries + spare,
        "collectives": is_drop_in and ours.collectives > theirs.collectives,
        "kernels": is_drop_in and chip == "H100" and ours.kernels > theirs.kernels,
        "blocks": (ours.blocks or _SMS) < _SMS <= (theirs.blocks or _SMS),
    }
    return [kind for kind, flag in is_over.items() if flag]
