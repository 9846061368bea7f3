"""What each line of NPUs allows."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Chip:
    name: str
    default_chunk_size: int
    default_partition_len: int
    max_eager_tokens: int
    max_partition_len: int
    max_window_and_chunk: int
    usable_bytes: int  # a device's memory, less what the runtime reserves on one chiplet


ATOM = Chip("ATOM", 128, 16384, 32768, 32768, 32768, (16 << 30) - (288 << 20))
REBEL = Chip("REBEL", 512, 8192, 16384, 16384, 32767, (144 << 30) - (1 << 30))
CHIPS = {"RBLN-CA": ATOM, "RBLN-CR": REBEL}  # by the start of a device's name
MIN_PARTITION_LEN = 1024
CHUNK_MULTIPLE = 64
IMAGE_BUCKET_MULTIPLE = 128
MAX_DELTA_CHUNK_SIZE = 128  # the rows that a recurrent layer solves at once


def find_chip(npu: str) -> Chip | None:
    return next((chip for start, chip in CHIPS.items() if npu.startswith(start)), None)


def chip_named(npu: str | None) -> Chip:
    """With no name, the vendor applies ATOM's limits."""
    return find_chip(npu or "") or ATOM
