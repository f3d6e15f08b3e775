"""Writes a file that another process may be reading."""

import os
from pathlib import Path


def write_whole(path: Path, content: bytes, mode: int = 0o600, uid: int | None = None) -> None:
    """Readers see the old content or the new, never a part."""
    draft = path.with_name(f".{path.name}.new")  # which no reader's *.json matches
    try:
        draft.touch(mode)
        draft.chmod(mode)  # whatever the umask
        draft.write_bytes(content)
        if uid is not None:
            os.chown(draft, uid, -1)
        draft.replace(path)
    except OSError:
        draft.unlink(missing_ok=True)
        raise
