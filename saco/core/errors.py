"""Errors that a user can act on. The command line prints them without a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager


class SacoError(ValueError):
    """An invalid argument, file or setting."""


class SafetyError(SacoError):
    """A request that the safety rules forbid. The message never quotes the request's text."""


@contextmanager
def wrap_load_errors(model_name: str) -> Iterator[None]:
    """Convert any error from another library's model loading to a `SacoError` that names the model.

    Those errors share no base class, and often omit the model's name.
    """
    try:
        yield
    except SacoError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
        raise SacoError(
            f"Could not load {model_name} ({cause}). Without internet access, fetch it first with "
            "saco doctor --fetch, or specify a local copy."
        ) from error
