"""Measures the peak memory of `migrate` on the CPU, with each form of `fresh`."""

import argparse
import multiprocessing
import resource
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax

import optax_clip as oc

_LEAF = (1024, 1024)
_FORMS = ("lambda: tx.init(params)", "tx.init(params)")


def _resident_bytes() -> int:
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * resource.getpagesize()


def _measure(form: str, leaves: int) -> tuple[int, int]:
    """The bytes of the saved state, and the most that `migrate` adds to them."""
    jax.config.update("jax_platforms", "cpu")

    def tree(value: float) -> dict[str, jax.Array]:
        return {f"layer{i}": jnp.full(_LEAF, value + i, "f") for i in range(leaves)}

    clipped = optax.chain(oc.clip_by_global_norm(1.0), optax.adamw(3e-4))
    tx = optax.chain(oc.watch(), oc.skip_bad_steps(clipped, num_stds=None))
    params = tree(0.1)
    # As Orbax restores `chain(optax.clip_by_global_norm(1.0), optax.adamw(3e-4))`.
    # A real restore has a peak of its own, which would hide that of `migrate`.
    adam = {"count": jnp.int32(1000), "mu": tree(0.2), "nu": tree(0.3)}
    saved: Any = [None, [adam, None, None]]
    jax.block_until_ready((params, saved))

    before = _resident_bytes()
    fresh = (lambda: tx.init(params)) if form == _FORMS[0] else tx.init(params)
    jax.block_until_ready((oc.migrate(saved, fresh), fresh))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return sum(x.nbytes for x in jax.tree.leaves(saved)), peak - before


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.migration", description=f"{__doc__} It needs Linux."
    )
    parser.add_argument("--leaves", type=int, default=128, help="weights of 4 MB each")
    args = parser.parse_args()
    print(f"JAX {jax.__version__}.\n")
    print("| `fresh` | state, MB | added, MB | peak ÷ state |\n|---|--:|--:|--:|")
    for form in _FORMS:
        # A process's peak never falls, so each form gets a process of its own.
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            state, added = pool.apply(_measure, (form, args.leaves))
        cells = f"{state / 1e6:,.0f} | {added / 1e6:,.0f} | {1 + added / state:.3f}"
        print(f"| `{form}` | {cells} |", flush=True)


if __name__ == "__main__":
    main()
