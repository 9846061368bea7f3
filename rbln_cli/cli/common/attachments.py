"""The texts that `--file` names."""

import sys
from collections.abc import Sequence

from rbln_cli.cli.common import stdin
from rbln_cli.cli.common.terminal import print_note
from rbln_cli.errors import RequestError
from rbln_cli.prompt.attachments import Attachment, read_attachment, read_file
from rbln_cli.prompt.pages import Ranges


def read_files(names: Sequence[str], ranges: Ranges | None = None) -> list[Attachment]:
    files = [_read_stdin(ranges) if name == "-" else read_file(name, ranges) for name in names]
    for file in files:
        if file.note:
            print_note(file.note)
    return files


def _read_stdin(ranges: Ranges | None) -> Attachment:
    if sys.stdin is None:
        raise RequestError(f"{stdin.NAME} holds no text; check it, or leave it out")
    return read_attachment(sys.stdin.buffer, stdin.NAME, ranges)
