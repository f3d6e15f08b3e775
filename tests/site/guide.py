"""The admin guide's commands, so that the test does what an admin would read."""

import re
from pathlib import Path

_TEXT = (Path(__file__).parents[2] / "docs/guides/install.md").read_text()
_BLOCKS = re.findall(r"^```sh\n(.*?)^```", _TEXT, re.M | re.S)


def block(words):
    """The one block that holds these words, for a site whose only node is gpu01."""
    (text,) = (text for text in _BLOCKS if words in text)
    return text.replace("gpu[01-04]", "gpu01")
