"""Sizes as people write and read them. Units are binary, as the vendor's are: 1GB is 2^30 bytes."""

import re
from collections.abc import Mapping
from typing import Any

_UNITS = ("B", "KB", "MB", "GB", "TB")


def parse_budget(text: str, whole_bytes: int) -> int:
    """Bytes from `12GB`, `80%`, a fraction or a byte count. Raises ValueError for anything else."""
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*(%|B|[KMGT](?:I?B)?)?", text.strip().upper())
    if match:
        number, unit = float(match[1]), match[2]
        if unit is None and number <= 1:
            number, unit = 100 * number, "%"
        if unit == "%" and 0 < number <= 100:
            return int(whole_bytes * number / 100)
        if unit != "%" and number > 0:
            return int(number * 1024 ** "BKMGT".index((unit or "B")[0]))
    raise ValueError(f"'{text}' is not a size; write it like 12GB or 80%")


def format_bytes(size_bytes: float) -> str:
    power = 0
    while size_bytes >= 1024 and power < len(_UNITS) - 1:
        size_bytes /= 1024
        power += 1
    if power == 0 or size_bytes >= 100:
        return f"{size_bytes:.0f} {_UNITS[power]}"
    digits = 1 if size_bytes >= 10 else 2
    return f"{size_bytes:.{digits}f} {_UNITS[power]}"


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


def format_shares(shares: Mapping[Any, float]) -> str:
    return ", ".join(
        f"{share:.0%} {name}" if share >= 0.01 else f"under 1% {name}"
        for name, share in shares.items()
    )


def ceil_pow2(number: int) -> int:
    return 1 << (number - 1).bit_length()
