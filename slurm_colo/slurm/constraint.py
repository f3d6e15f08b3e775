"""Whether one node meets a job's --constraint."""

import re
from collections.abc import Collection, Iterator


def meets(constraint: str, features: Collection[str]) -> bool:
    """As in Slurm, & and | bind equally, from the left. Node counts (*N) mean nothing here."""
    return _group(iter(re.findall(r"[&,|()\[\]]|[^&,|()\[\]]+", constraint)), features)


def _group(tokens: Iterator[str], features: Collection[str]) -> bool:
    result, either = True, False
    for token in tokens:
        if token in (")", "]"):
            break
        if token in ("&", ",", "|"):
            either = token == "|"
        elif not token.startswith("*"):
            nested = token in ("(", "[")
            value = _group(tokens, features) if nested else token.partition("*")[0] in features
            result = (result or value) if either else (result and value)
    return result
