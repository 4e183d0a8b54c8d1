"""The `mlm` entry of plans of version 1 (up to 0.3.1), which had no `version` and no `kind`."""

from collections.abc import Callable
from typing import Any

from nnunet_mlm.migrations.recipes import migrate_recipe


def migrate_run_record(record: dict[str, Any]) -> dict[str, Any]:
    """Upgrade to version 2, to which 3 only adds optional keys.

    An adaptation gets an empty `label_mapping`, which `migrate_label_mapping` fills.
    """
    if "version" in record:
        return record
    record = record | {"version": 2, "recipe": migrate_recipe(record["recipe"])}
    if "masks" in record:
        return record | {"kind": "prior"}
    replay = record["replay"] and {"unlabelled": []} | record["replay"]
    return record | {"kind": "adaptation", "replay": replay, "label_mapping": {}}


def migrate_label_mapping(stored: dict[int, int], match_labels: Callable[[], dict[int, int]]) -> dict[int, int]:
    """Return the stored mapping, or for version 1, which stored only organ names, the result of `match_labels`."""
    return stored or match_labels()
