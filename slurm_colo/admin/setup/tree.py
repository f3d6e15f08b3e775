"""The files that setup reads and changes, under DESTDIR if that is given."""

import difflib
import os
import stat
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from slurm_colo.model import ColoError

# These are installed as they are shipped.
_LONG_MODULES = ("colo.lua", "colo_cli.lua", "colo_fit.lua", "colo_ordinary.lua", "colo_state.lua")


def encode(text: str) -> bytes:
    """Bytes that were not UTF-8 go back as they came."""
    return text.encode(errors="surrogateescape")


@dataclass(frozen=True)
class Change:
    path: Path  # as the cluster will see it
    old: bytes | None  # None: no file
    new: bytes | None

    def diff(self) -> Iterator[str]:
        """A unified diff, but only a line for what would bury the site's own files."""
        bulky = self.path.suffix in (".so", ".json") or self.path.name in _LONG_MODULES
        if bulky or self.new in (None, self.old):
            yield f"=== {self.path}: {'removed' if self.new is None else 'written'}"
            return
        old, new = (b.decode(errors="replace").splitlines() for b in (self.old or b"", self.new))
        before = os.devnull if self.old is None else str(self.path)
        yield from difflib.unified_diff(old, new, before, str(self.path), lineterm="", n=1)

    def lines(self) -> tuple[list[str], list[str]]:
        """Those that go and those that come, whatever their order and spacing."""
        texts = ((content or b"").decode(errors="replace") for content in (self.old, self.new))
        old, new = (
            Counter(" ".join(line.split()) for line in text.splitlines() if line.strip())
            for text in texts
        )
        return list((old - new).elements()), list((new - old).elements())


@dataclass(frozen=True)
class Tree:
    """With a DESTDIR, a file is read from there if it is there, and is only ever written there."""

    destdir: Path | None = None
    # A configless host's copies of Slurm's files, by their paths on the controller.
    cached: Mapping[Path, Path] = field(default_factory=dict)

    def read(self, path: Path) -> bytes | None:
        source = self._source(path)
        try:
            return source.read_bytes()
        except FileNotFoundError:
            return None
        except OSError as error:
            raise ColoError(f"cannot read {source} ({error.strerror}); run this as root") from error

    def text(self, path: Path) -> str | None:
        content = self.read(path)
        return None if content is None else content.decode(errors="surrogateescape")

    def change(self, path: Path, new: bytes | None) -> Change | None:
        old = self.read(path)
        if not self._target(path).exists():  # under DESTDIR, even if it is in its real place
            return None if new is None else Change(path, old, new)
        return None if old == new else Change(path, old, new)

    def apply(self, changes: Sequence[Change]) -> None:
        """Every file is drafted before any is replaced, so a full disk changes nothing."""
        drafts: dict[Path, Path] = {}
        umask = os.umask(0o022)  # every user's sbatch reads these files
        try:
            for change in changes:
                if change.new is not None:
                    target = self._target(change.path)
                    drafts[change.path] = target.with_name(f".{target.name}.new")
                    self._draft(drafts[change.path], change.path, change.new)
            for change in changes:
                if change.new is None:
                    self._target(change.path).unlink()
                else:
                    drafts.pop(change.path).replace(self._target(change.path))
        except OSError as error:
            raise ColoError(
                f"cannot write {change.path} ({error.strerror}); run this as root, or set DESTDIR"
            ) from error
        finally:
            os.umask(umask)
            for draft in filter(os.path.isfile, drafts.values()):
                draft.unlink()

    def _draft(self, draft: Path, path: Path, content: bytes) -> None:
        draft.parent.mkdir(parents=True, exist_ok=True)
        draft.unlink(missing_ok=True)
        with draft.open("xb") as file:
            file.write(content)
            mode = 0o755 if content.startswith(b"#!") else 0o644
            if self._source(path).exists():
                before = self._source(path).stat()
                mode = stat.S_IMODE(before.st_mode) | (mode & 0o111)
                if os.geteuid() == 0:
                    os.fchown(file.fileno(), before.st_uid, before.st_gid)
            os.fchmod(file.fileno(), mode)

    def _source(self, path: Path) -> Path:
        if path in self.cached:
            return self.cached[path]
        return self._target(path) if self._target(path).exists() else path

    def _target(self, path: Path) -> Path:
        """Links are followed, as many sites link slurm.conf to a shared folder."""
        if not self.destdir:
            return path.resolve()
        root = self.destdir.resolve()
        target = (root / os.path.normpath(path).lstrip("/")).resolve()
        if not target.is_relative_to(root):
            raise ColoError(f"under DESTDIR, {path} links out to {target}; copy the file instead")
        return target
