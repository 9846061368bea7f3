"""Reads YAML against the schema, so that every error comes with its line.

The schema, not YAML's guesswork, decides what a scalar is: an adapter may be called `no` or `2024`,
and `1e-5` and `"8"` are numbers where a number is wanted.
"""

import re
import types
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import msgspec
import yaml

from rbln_cli.errors import RecipeError, suggest
from rbln_cli.sampling import explain

MAX_DEPTH = 32
MAX_NODES = 100_000  # after aliases are expanded
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NUMBER = re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?")
# Text pasted from a page has no-break spaces. In an indent, or after a key, they are spaces.
_PASTED_SPACES = re.compile(r"^[ \xa0-]*([\w.]+:[ \xa0]*)?", re.MULTILINE)
_MERGE = "tag:yaml.org,2002:merge"


def read_yaml(text: str, name: str, schema: Any) -> dict[str, Any]:
    root = _compose(_PASTED_SPACES.sub(lambda match: match[0].replace("\xa0", " "), text), name)
    if root is None:
        raise RecipeError(f"{name} is empty; a recipe needs at least 'model: <hub id or folder>'")
    return _Reader(name).read_all(root, schema)


def read_assignment(assignment: str, schema: Any) -> dict[str, Any]:
    """Reads `a.b=value` as the recipe `a: {b: value}`."""
    key, equals, text = assignment.partition("=")
    name = f"--set {assignment}"
    if not equals or not key.strip():
        raise RecipeError(f"{name}: write it as key=value, such as max_seq_len=4096")
    node = _compose(text, name) if text.lstrip().startswith(tuple("[{\"'")) else None
    node = node or yaml.ScalarNode("", text)
    for part in reversed(key.strip().split(".")):
        node = yaml.MappingNode("", [(yaml.ScalarNode("", part), node)])
    return _Reader(name, has_lines=False).read_all(node, schema)


def _compose(text: str, name: str) -> yaml.Node | None:
    try:
        depth = 0
        for event in yaml.parse(text, yaml.SafeLoader):  # composing recurses; parsing does not
            if isinstance(event, yaml.CollectionStartEvent):
                depth += 1
            elif isinstance(event, yaml.CollectionEndEvent):
                depth -= 1
            if depth > MAX_DEPTH:
                raise RecipeError(f"{name} is nested deeper than the limit of {MAX_DEPTH}")
        roots = [node for node in yaml.compose_all(text, yaml.SafeLoader) if not _is_null(node)]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = error.problem or ""
        if "'\\t'" in problem:
            problem = "YAML does not allow a tab here; use spaces"
        raise RecipeError(f"{name}:{line}: {problem}") from None
    except yaml.YAMLError as error:
        raise RecipeError(f"{name} is not YAML: {str(error).splitlines()[0]}") from None
    if len(roots) > 1:
        raise RecipeError(f"{name} holds several YAML documents; keep one")
    return roots[0] if roots else None


def _is_null(node: yaml.Node) -> bool:
    plain = isinstance(node, yaml.ScalarNode) and not node.style
    return plain and node.value in ("", "~", "null", "Null", "NULL")


def _members(kind: Any) -> list[Any]:
    """The members of a union, except None. A scalar keeps its constraints."""
    if get_origin(kind) is Annotated:
        return [kind] if _bare(kind) in (int, float, str) else _members(_bare(kind))
    if get_origin(kind) in (Union, types.UnionType):
        return [inner for member in get_args(kind) for inner in _members(member)]
    return [] if kind is type(None) else [kind]


def _is_section(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, msgspec.Struct)


def _bare(kind: Any) -> Any:
    return get_args(kind)[0] if get_origin(kind) is Annotated else kind


class _Reader:
    def __init__(self, name: str, has_lines: bool = True) -> None:
        self.name, self.has_lines = name, has_lines
        self.errors: list[str] = []
        self.nodes = 0

    def read_all(self, root: yaml.Node, schema: Any) -> dict[str, Any]:
        values = self.read(root, schema, ())
        if self.errors:
            raise RecipeError("\n".join(list(dict.fromkeys(self.errors))[:20]))
        return values

    def add_error(self, node: yaml.Node, message: str) -> None:
        line = f":{node.start_mark.line + 1}" if self.has_lines else ""
        self.errors.append(f"{self.name}{line}: {message}")

    def check_limits(self, depth: int) -> None:
        self.nodes += 1
        if self.nodes > MAX_NODES or depth > MAX_DEPTH:
            raise RecipeError(
                f"{self.name} expands past the limit of {MAX_NODES:,} values or {MAX_DEPTH} "
                "levels; check its YAML aliases"
            )

    def read(self, node: yaml.Node, kind: Any, path: tuple[str, ...]) -> Any:
        self.check_limits(len(path))
        if _is_null(node):
            return None
        members = [dict[str, Any], tuple[Any, ...], Any] if kind is Any else _members(kind)
        mappings = [m for m in members if _is_section(m) or get_origin(m) is dict]
        items = [get_args(m)[0] for m in members if get_origin(m) is tuple]
        scalars = [m for m in members if m not in mappings and get_origin(m) is not tuple]
        key = ".".join(filter(None, path)) or "a recipe"
        if isinstance(node, yaml.MappingNode) and mappings:
            return self.read_mapping(node, mappings[0], path)
        if isinstance(node, yaml.SequenceNode) and items:
            return [self.read(item, items[0], (*path, "")) for item in node.value]
        if isinstance(node, yaml.ScalarNode) and scalars:
            return self.read_scalar(node, node.value, scalars[0], key)
        if isinstance(node, yaml.ScalarNode) and items and not _is_section(items[0]):
            pieces = [node.value] if _bare(items[0]) is str else node.value.split(",")
            return [self.read_scalar(node, piece, items[0], key) for piece in pieces]
        collection = "a list" if items else "a mapping of 'key: value'"
        self.add_error(node, f"{key} must be {'one value' if scalars else collection}")
        return None

    def read_mapping(self, node: yaml.MappingNode, kind: Any, path: tuple[str, ...]) -> Any:
        fields = {f.name: f for f in msgspec.structs.fields(kind)} if _is_section(kind) else None
        values = {}
        for name, (key, value) in self.entries(node, len(path)).items():
            if fields is None:
                key_kind, value_kind = get_args(kind)
                self.read_scalar(key, name, key_kind, f"a key of {'.'.join(path)}")
                values[name] = self.read(value, value_kind, (*path, name))
            elif name in fields:
                values[name] = self.read(value, fields[name].type, (*path, name))
            else:
                place = f" under {'.'.join(filter(None, path))}" if path else ""
                self.add_error(key, f"unknown key '{name}'{place}; {_hint(name, kind)}")
        return values

    def entries(self, node: yaml.MappingNode, depth: int) -> dict[str, tuple[yaml.Node, yaml.Node]]:
        """A mapping's key and value nodes by name. Its own entries override those from `<<`."""
        self.check_limits(depth)
        explicit: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        merged: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        for key, value in node.value:
            if key.tag == _MERGE:
                for base in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    if isinstance(base, yaml.MappingNode):
                        merged = self.entries(base, depth + 1) | merged
                    else:
                        self.add_error(key, "'<<' takes a mapping")
            elif not isinstance(key, yaml.ScalarNode):
                self.add_error(key, "a key must be a plain name")
            elif key.value in explicit:
                first = explicit[key.value][0].start_mark.line + 1
                self.add_error(key, f"'{key.value}' is repeated, first on line {first}; keep one")
            else:
                explicit[key.value] = (key, value)
        return merged | explicit

    def read_scalar(self, node: yaml.Node, text: str, kind: Any, key: str) -> Any:
        if kind is Any:
            return text if getattr(node, "style", None) else _parse_scalar(text)
        if get_origin(kind) is Literal:
            if text.strip() not in get_args(kind):
                self.add_error(node, f"{key} cannot be '{text}'; {suggest(text, get_args(kind))}")
            return text.strip()
        try:
            value = text if _bare(kind) is str else _parse_scalar(text.strip())
            return msgspec.convert(value, kind, strict=False)
        except msgspec.ValidationError as error:
            self.add_error(node, f"{key} cannot be '{text}': {explain(error)}")
            return None


def _parse_scalar(text: str) -> bool | int | float | str:
    if _NUMBER.fullmatch(text) and len(text) < 100:
        digits = text.replace("_", "")
        return int(digits) if digits.lstrip("+-").isdigit() else float(digits)
    return _BOOLEANS.get(text.lower(), text)


def _hint(name: str, section: Any) -> str:
    for field in msgspec.structs.fields(section):
        inner_sections = filter(_is_section, _members(field.type))
        if any(name in inner.__struct_fields__ for inner in inner_sections):
            return f"it belongs under '{field.name}:'"
    return suggest(name, section.__struct_fields__)
