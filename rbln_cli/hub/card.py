"""The model card: a README.md whose last line tells whether anyone has edited it."""

import hashlib
import re

import yaml

from rbln_cli.artifact.manifest import Manifest
from rbln_cli.artifact.summary import describe_modules
from rbln_cli.hub import client as hub
from rbln_cli.hub.pull import format_ref
from rbln_cli.units import format_bytes

CARD = "README.md"


def write_card(manifest: Manifest, example: tuple[str, str], repo: str, size_bytes: int) -> bytes:
    """`example` is the task's pipeline tag on the hub, and the flags of a first run."""
    tag, flags = example
    header = {"library_name": "rbln", "pipeline_tag": tag, "tags": ["rbln", manifest.target]}
    model, revision = manifest.source.model, manifest.source.revision
    if hub.HUB_ID.fullmatch(model):
        header["base_model"] = model
        base = _code(model) + (f" at {_code(revision)}" if revision else "")
    else:
        base = "A checkpoint that was not taken from the hub"
    limits = manifest.decoder or manifest.text
    facts = {
        "Base model": base,
        "Architecture": _code(manifest.architecture),
        "Task": _code(manifest.task),
        "Target": _code(manifest.target),
        "Precision": ", ".join(
            f"{_code(module['weights'])} ({_code(module['name'])})"
            for module in describe_modules(manifest)
        ),
        "Size": format_bytes(size_bytes),
        "Context": limits and f"{limits.max_seq_len} tokens",
        "Adapters": ", ".join(map(_code, manifest.adapters)),
        "Compiled by": f"rbln {_code(manifest.rbln_version)}",
    }
    lines = [
        f"---\n{yaml.safe_dump(header, sort_keys=False)}---\n",
        f"# {_code(repo)}\n",
        "A model compiled with `rbln`. It runs without its checkpoint, and transformers cannot "
        "load it. The base model's licence applies.\n",
        *(f"- **{label}:** {fact}" for label, fact in facts.items() if fact),
        f"\n## Run it\n\n```sh\nrbln run {format_ref(repo)} {flags}\n```\n",
        f'```python\nimport rbln_cli\n\nmodel = rbln_cli.load("{format_ref(repo)}")\n```\n\n',
    ]
    return _with_checksum("\n".join(lines).encode())


def is_unedited(card: bytes) -> bool:
    return card == _with_checksum(card.rpartition(b"<!--")[0])


def _with_checksum(body: bytes) -> bytes:
    digest = hashlib.sha256(body).hexdigest()[:16].encode()
    return body + b"<!-- `rbln push` rewrites this card until it is edited. %b -->\n" % digest


def _code(text: str) -> str:
    """A code span on one line, fenced so that nothing in it is read as Markdown or HTML."""
    text = "".join(char if char.isprintable() else " " for char in text)
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text or not text else f"`{text}`"
