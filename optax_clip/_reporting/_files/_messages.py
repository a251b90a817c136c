"""Wording that the readers share."""

import contextlib
from collections.abc import Iterator

from optax_clip._reporting._words import shortened

FORMS = (
    "The forms that work are CSV or TSV with a header, JSON Lines, trainer_state.json, "
    "TensorBoard's event files, Orbax checkpoints and files of Flax's `to_bytes`."
)


def first_line(error: Exception) -> str:
    """A library's message may run to pages."""
    return shortened(str(error).strip().partition("\n")[0] or repr(error), 200)


def check_size(size: int, limit: int, what: str, advice: str) -> None:
    """Both sizes are in bytes."""
    if size > limit:
        raise ValueError(
            f"{what} {size / 1e9:.2f} GB, and the limit is {limit / 1e9:g} GB. {advice}"
        )


@contextlib.contextmanager
def needs_extra() -> Iterator[None]:
    """Adds the command that installs it to the error for a missing package."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"The package {str(error.name).partition('.')[0]} is missing. Run "
            '`pip install "optax-clip[report]"`.',
            name=error.name,
        ) from None
