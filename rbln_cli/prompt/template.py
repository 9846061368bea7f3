"""Chat templates, rendered as transformers renders them, in a sandbox."""

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from rbln_cli.errors import RequestError


class _Generation(Extension):
    """`{% generation %}` marks a reply for training. Here it only passes its contents through."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body, lineno=line)


def _to_json(value: Any, *args: Any, **kwargs: Any) -> str:
    """Replaces Jinja's `tojson`, which escapes HTML and sorts keys."""
    positional = zip(("ensure_ascii", "indent", "separators", "sort_keys"), args, strict=False)
    return json.dumps(value, **{"ensure_ascii": False, **dict(positional), **kwargs})


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class ChatTemplate:
    def __init__(self, source: str, tokens: dict[str, str]) -> None:
        """`tokens` are the named ones, such as `bos_token`. Raises ValueError on a syntax error."""
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(
            tokens,
            tools=None,
            documents=None,
            raise_exception=_raise_exception,
            strftime_now=lambda format: datetime.now().strftime(format),
        )
        try:
            self._template = environment.from_string(source)
        except (jinja2.TemplateError, RecursionError) as error:
            raise ValueError(error) from None

    def render(
        self,
        messages: list[dict[str, Any]],
        add_generation_prompt: bool = True,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        try:
            return self._template.render(
                variables or {}, messages=messages, add_generation_prompt=add_generation_prompt
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise RequestError(
                f"the model's chat template refuses these messages: {error}"
            ) from None
