"""Whether a folder can still be written to."""

import tempfile
from pathlib import Path

_PROBE_BYTES = 64 * 1024  # ample for a new job's files


def write_fault(folder: Path) -> str | None:
    """Found by writing, since free blocks say nothing of inodes, quotas or a read-only mount."""
    try:
        with tempfile.TemporaryFile(dir=folder) as probe:
            probe.write(bytes(_PROBE_BYTES))
    except OSError as error:
        return f"cannot write to {folder} ({error.strerror})"
    return None
