"""The recipe's keys as a JSON Schema for editors, and as a table for the manual."""

from collections.abc import Iterator
from typing import Any

import msgspec

from rbln_cli.recipe.schema import RecipeFile


def json_schema() -> dict[str, Any]:
    definitions = msgspec.json.schema(RecipeFile)["$defs"]
    root = definitions.pop("RecipeFile") | {"title": "rbln recipe"}
    # The reader takes these as well: a byte count as a number, and one item for a list.
    for section in (root, *definitions.values()):
        for name, key in section["properties"].items():
            members = key.get("anyOf", [])
            lists = [member for member in members if member.get("type") == "array"]
            members += [member["items"] for member in lists if member["items"] not in members]
            if name == "memory_budget":
                members.append({"type": "number"})
    draft = "https://json-schema.org/draft/2020-12/schema"
    return {"$schema": draft, **root, "$defs": definitions}


def describe_keys() -> Iterator[tuple[str, str, str]]:
    """Each key's dotted name, type and meaning. A section that appears again is listed once."""
    schema = json_schema()
    seen = {"Keys", "DecoderKeys", "Vlm"}

    def walk(section: dict[str, Any], prefix: str) -> Iterator[tuple[str, str, str]]:
        for name, key in section["properties"].items():
            member = next(m for m in key.get("anyOf", [key]) if m.get("type") != "null")
            yield prefix + name, _type_name(member), key["description"]
            inner = member.get("items", member).get("$ref", "").rpartition("/")[2]
            if inner and inner not in seen:
                seen.add(inner)
                yield from walk(schema["$defs"][inner], f"{prefix}{name}.")

    order = ["model", "revision", "task", "output", "target", "targets", "dtype"]
    schema["properties"] = dict.fromkeys(order) | schema["properties"]
    return walk(schema, "")


def _type_name(member: dict[str, Any]) -> str:
    if "enum" in member:
        return ", ".join(member["enum"])
    names = {"string": "text", "array": "list", "object": "mapping"}
    kind = member.get("type", "object")
    return names.get(kind, kind)
