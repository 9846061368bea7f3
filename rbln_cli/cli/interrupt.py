"""Python notices Ctrl-C only between calls into native code, and one of torch's or Pillow's can
take seconds. So a thread ends the process if it is still there a moment later. Nothing that a
command writes is harmed by a sudden stop."""

import os
import signal
import sys
import time
from threading import Thread

from rbln_cli.cli.terminal import is_screen

INTERRUPTED = 128 + signal.SIGINT
GRACE_SECONDS = 0.6
_SHOW_CURSOR = b"\x1b[?25h\n"  # a progress bar hides it


def watch() -> None:
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)
    Thread(target=_leave_soon_after, args=(reader,), daemon=True).start()


def unwatch() -> None:
    """For a chat, where Ctrl-C stops only the reply."""
    signal.set_wakeup_fd(-1)


def _leave_soon_after(signals: int) -> None:
    on_screen = is_screen(sys.stderr)
    while signal.SIGINT not in os.read(signals, 64):
        pass
    time.sleep(GRACE_SECONDS)
    if on_screen:
        os.write(2, _SHOW_CURSOR)
    os._exit(INTERRUPTED)
