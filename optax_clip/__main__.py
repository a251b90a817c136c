"""Runs the command as a process of its own: `optax-clip` or `python -m optax_clip`."""

import gc
import io
import logging
import signal
import sys
from typing import Any

import jax

from optax_clip._command import main


def _report_unraisable(unraisable: Any) -> None:
    """After one read of a checkpoint fails, the others find their event loop closed."""
    if str(unraisable.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(unraisable)


def run() -> None:
    # A training run on this machine may need all of the accelerator's memory.
    jax.config.update("jax_platforms", "cpu")
    # Orbax raises an error once, but also logs its traceback for each array.
    logging.disable()
    sys.unraisablehook = _report_unraisable
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if hasattr(signal, "SIGPIPE"):  # End quietly in a pipe to `head`.
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    # Or Python would search all that JAX has imported for cycles, again and at exit.
    gc.freeze()
    sys.exit(main())


if __name__ == "__main__":
    run()
