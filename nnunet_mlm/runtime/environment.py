"""Temporary environment variables."""

import os
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def override_environment(values: dict[str, str]) -> Iterator[None]:
    """Set the environment variables in `values`, and restore their previous state on exit."""
    previous_values = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update(previous_values)
