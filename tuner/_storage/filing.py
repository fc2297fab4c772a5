"""Under which name each study of a database keeps its files.

A study keeps the folder that it began with, since deployments point into it. So after the dashboard's Rename, the
folder of a study's present name may be another's.
"""

import itertools
from collections.abc import Mapping
from typing import Any

FILED_AS = "tune:filed_as"


def claim_of(records: Mapping[str, Any]) -> str | None:
    """Earlier releases used the name that the study had when it ended."""
    result = records.get("tune:result")
    claim = records.get(FILED_AS) or (result.get("study") if isinstance(result, dict) else None)
    return claim if isinstance(claim, str) else None


def filed_names(studies: Mapping[str, Mapping[str, Any]]) -> dict[str, str]:
    """For the records of each study, a name that no other has. A copy of a study yields to its original."""
    claims = {name: claim_of(records) for name, records in studies.items()}
    owners: dict[str, str] = {}
    for name in sorted(claims, key=lambda name: claims[name] != name):
        if claim := claims[name]:
            owners.setdefault(claim, name)
    for name in [name for name in studies if name not in owners.values()]:
        choices = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
        owners[next(choice for choice in choices if choice not in owners)] = name
    return {name: filed_as for filed_as, name in owners.items()}
