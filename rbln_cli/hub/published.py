"""The files that a push uploads: checked, without local paths, and with no token in them."""

import hashlib
import json
import re
from typing import Any

import msgspec

from rbln_cli.artifact.manifest import MANIFEST, File
from rbln_cli.artifact.reader import LARGE_SUFFIXES, Artifact
from rbln_cli.errors import ArtifactError
from rbln_cli.platform import Buffer
from rbln_cli.progress import Progress
from rbln_cli.textfile import parse_json

# Only under these keys is a leading slash a path: a system prompt may well begin "/no_think".
_PATH_KEY = re.compile(r"model|path|.*_(path|file)")
_TOKEN = rb"hf_[A-Za-z0-9]{34}\b"
_MIN_TOKEN_LENGTH = 16  # a mirror may take any word for a token, and a vocabulary holds most words


def published_files(artifact: Artifact, token: str, progress: Progress) -> dict[str, Buffer]:
    """Each file's content by its name, the manifest's included."""
    listed = artifact.manifest.files
    files: dict[str, Buffer] = {}
    with progress.task("Checking", len(listed), "files") as update:
        for done, name in enumerate(listed, 1):
            artifact.check(name)
            files[name] = artifact.read(name)
            update(done)

    manifest = _without_paths(artifact.json(MANIFEST))
    for name in (name for name in listed if name.endswith("config.json")):
        # Python's parser, since transformers writes `Infinity`, which is not JSON.
        stored = parse_json(artifact.text(name), str(artifact.path / name), ArtifactError)
        settings = _without_paths(stored)
        if settings != stored:
            files[name] = content = (json.dumps(settings, indent=2) + "\n").encode()
            digest = hashlib.sha256(content).hexdigest()
            manifest["files"][name] = File(size_bytes=len(content), sha256=digest)
    files[MANIFEST] = msgspec.json.format(msgspec.json.encode(manifest)) + b"\n"

    # transformers has saved the token that it was called with into tokenizer_config.json.
    secrets = [_TOKEN]
    if len(token) >= _MIN_TOKEN_LENGTH:
        secrets.append(re.escape(token.encode()))
    for name, data in files.items():
        if not name.endswith(LARGE_SUFFIXES) and any(re.search(secret, data) for secret in secrets):
            raise ArtifactError(
                f"{artifact.path / name} holds a hub token, so nothing was pushed; remove it from "
                "the checkpoint, adapter or recipe that it came from, and compile again"
            )
    return files


def _without_paths(content: Any) -> Any:
    if isinstance(content, list):
        return [_without_paths(item) for item in content]
    if not isinstance(content, dict):
        return content
    kept = {
        key: _without_paths(value)
        for key, value in content.items()
        if not (isinstance(value, str) and value.startswith("/") and _PATH_KEY.fullmatch(key))
    }
    if "lora_name" in kept:  # the vendor's configs must have a path
        kept.setdefault("lora_path", f"adapters/{kept['lora_name']}")
    return kept
