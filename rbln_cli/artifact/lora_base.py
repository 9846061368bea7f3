# SHIM: the whole file.
"""Moved to checkpoint/peft_base.py."""

from typing import Any

from rbln_cli.checkpoint import peft, peft_base

check_packed_copies = peft_base.check_packed_copies


def with_chat_format(lora: Any, folder: Any, base: Any, task: str, vision: Any) -> Any:
    files = peft.open_adapter(folder, {}).prompt_files
    return peft_base.with_chat_format(lora, files, base, task == "chat", bool(vision))
