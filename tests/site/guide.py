"""The admin guide's commands, so that the test does what an admin would read."""

import re
from pathlib import Path

_GUIDES = Path(__file__).parents[2] / "docs/guides"
_TEXT = "".join((_GUIDES / page).read_text() for page in ("install.md", "upgrade.md"))
_BLOCKS = re.findall(r"^```sh\n(.*?)^```", _TEXT, re.M | re.S)


def block(words):
    """The one block that holds these words, for a site whose only node is gpu01."""
    (text,) = (text for text in _BLOCKS if words in text)
    return text.replace("gpu[01-04]", "gpu01")
