"""What `rbln` remembers in `artifacts/.rbln` under the current directory.

All of it can be lost: a command then hashes its files again, or asks for a REF.
"""

import hashlib
import json
import os
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from rbln_cli.progress import SILENT, Progress
from rbln_cli.textfile import keep

ARTIFACTS = Path("artifacts")
FOLDER = ARTIFACTS / ".rbln"
# File times tick coarsely. A file changed this recently could change again and look the same.
_SETTLED_NS = 50_000_000


def last_artifact() -> Path | None:
    path = _read(FOLDER / "last.json").get("artifact")
    return Path(path) if isinstance(path, str) else None


def remember_artifact(path: Path) -> None:
    if path.is_relative_to(Path.cwd()):
        path = path.relative_to(Path.cwd())
    keep(FOLDER / "last.json", json.dumps({"artifact": str(path)}))


def forget_artifact(path: Path) -> None:
    if (last := last_artifact()) and last.resolve() == path:
        keep(FOLDER / "last.json", "{}")


def settle() -> None:
    """Waits until `hash_files` can remember files that were just written."""
    time.sleep(_SETTLED_NS / 1e9)


def hash_files(
    paths: Iterable[Path], progress: Progress = SILENT, folder: Path = FOLDER
) -> dict[Path, str]:
    """Each file's SHA-256. A file is read only if its size, times or inode have changed since
    they were recorded in `folder`."""
    known = _read(folder / "hashes.json")
    stamps = {path: _stamp(path) for path in paths}
    hashes = {}
    for path, stamp in stamps.items():
        entry = known.get(str(path.absolute()))  # the stamp, and then the hash
        if isinstance(entry, list) and entry[:-1] == stamp:
            hashes[path] = entry[-1]
    stale = [path for path in stamps if path not in hashes]
    if not stale:
        return hashes
    started, done = time.time_ns(), 0
    with progress.task("Hashing", sum(stamps[path][0] for path in stale), "bytes") as update:
        for path in stale:
            digest = hashlib.sha256()
            with path.open("rb") as file:
                while piece := file.read(1 << 20):
                    digest.update(piece)
                    done += len(piece)
                    update(done)
            hashes[path] = digest.hexdigest()
            if started - stamps[path][2] > _SETTLED_NS:
                known[str(path.absolute())] = [*stamps[path], hashes[path]]
    # Path.exists would raise for a file that has since become unreadable.
    present = {name: entry for name, entry in known.items() if os.path.exists(name)}  # noqa: PTH110
    keep(folder / "hashes.json", json.dumps(present))
    return hashes


def _stamp(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]


def _read(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}
