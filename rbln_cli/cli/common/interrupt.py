"""Python notices Ctrl-C only between calls into native code, and one of torch's or Pillow's can
take seconds. So a thread ends the process if it is still there a moment later. Nothing that a
command writes is harmed by a sudden stop."""

import os
import signal
import sys

from rbln_cli.cli.common.terminal import is_screen
from rbln_cli.targets.cpu import _native

INTERRUPTED = 128 + signal.SIGINT
GRACE_SECONDS = 0.4
_SHOW_CURSOR = "\x1b[?25h\n"  # a progress bar hides it


def watch() -> None:
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)
    last_output = _SHOW_CURSOR if is_screen(sys.stderr) else ""
    _native.exit_after_interrupt(reader, GRACE_SECONDS, last_output)


def unwatch() -> None:
    """For a chat, where Ctrl-C stops only the reply."""
    signal.set_wakeup_fd(-1)
