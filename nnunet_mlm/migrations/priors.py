"""Prior metadata of formats 1 and 2."""

from typing import Any


def migrate_prior_metadata(metadata: dict[str, Any], version: int) -> dict[str, Any]:
    """Upgrade to format 3, which only adds optional keys to format 2."""
    if version > 1:
        return metadata
    organs = [organ | {"label": label, "at_edge": 0} for label, organ in enumerate(metadata["organs"], 1)]
    return metadata | {"organs": organs, "scan_sides": None}
