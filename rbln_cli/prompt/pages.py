"""A choice of pages, such as 1-3,7, from a PDF or a TIFF."""

import re
from dataclasses import dataclass
from typing import Any

from rbln_cli.errors import RequestError

Ranges = tuple[tuple[int, int | None], ...]  # each one's first and last page; None is to the end


@dataclass(frozen=True)
class Pages:
    """Stands for some of a file's pages. A JPEG or the like has none to choose, and stays whole."""

    source: Any  # a path, a data: URL or a file's bytes
    ranges: Ranges

    def __str__(self) -> str:
        return str(self.source)

    @property
    def name(self) -> str:
        (first, last), *others = self.ranges
        return f"{self} (page {first})" if first == last and not others else str(self)


def parse_ranges(value: Any) -> Ranges:
    text = ",".join(map(str, value)) if isinstance(value, list | tuple | range) else str(value)
    ranges = []
    for word in text.split(","):
        found = re.fullmatch(r"([1-9]\d{0,5})(-(\d{1,6})?)?", word.replace(" ", ""), re.ASCII)
        if not found or (found[3] and int(found[3]) < int(found[1])):
            raise RequestError(f"pages are counted from 1, as in 1-3,7 or 5-; not {text!r:.40}")
        last = found[3] if found[2] else found[1]
        ranges.append((int(found[1]), int(last) if last else None))
    return tuple(ranges)


def page_numbers(ranges: Ranges | None, count: int, name: str) -> list[int]:
    """In the order given, and each once."""
    numbers: dict[int, None] = {}
    for first, last in ranges or ((1, None),):
        if max(first, last or 0) > count:
            raise RequestError(f"{name} has no page {max(first, last or 0)}; its last is {count}")
        numbers |= dict.fromkeys(range(first, (last or count) + 1))
    return list(numbers)
