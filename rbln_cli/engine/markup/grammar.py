"""The grammar of a whole reply: any thinking, and then text, a JSON value or tool calls."""

from collections.abc import Mapping
from typing import Any

from msgspec import structs

from rbln_cli.engine.markup.calls import SYNTAXES, bare_openers
from rbln_cli.engine.markup.format import HARMONY, ReplyFormat, Schema
from rbln_cli.engine.markup.lark import ANY_SPACE, ANY_TEXT, SPACE, Lark, either, optional, quoted
from rbln_cli.engine.markup.schemas import enforceable
from rbln_cli.engine.markup.values import GemmaValues, JsonValues, XmlValues

_CALL_ID = "/[A-Za-z0-9]{9}/"  # which some of Mistral's models write, and which is not kept


def reply_grammar(format: ReplyFormat, schema: Schema | None, options: Mapping[str, Any]) -> str:
    """`schema` is for a reply that calls no tool, and `options` are for its JSON."""
    lark = Lark(format.special)
    format = structs.replace(format, tools=enforceable(format.tools))
    value = None if schema is None else lark.json(schema, options)
    if format.syntax == HARMONY:
        return lark.source(_harmony(lark, format, value))
    answers = []
    if format.tool_choice != "required":
        answers.append(f"{lark.terminal(SPACE)}? {value}" if value else _text(lark, format))
    if format.tools and format.tool_choice != "none":
        allows_text = format.tool_choice == "auto" and value is None
        answers.append(_calls(lark, format, ANY_TEXT if allows_text else SPACE))
    return lark.source(f"{_thinking(lark, format)} {either(answers)}")


def _thinking(lark: Lark, format: ReplyFormat) -> str:
    if format.thinking is None or format.state not in ("start", "reasoning"):
        return ""
    opener, closer = format.thinking
    thought = lark.until(ANY_TEXT, closer)
    if format.state == "reasoning":
        return thought
    return optional(f"{lark.until(SPACE, opener)} {thought}")


def _text(lark: Lark, format: ReplyFormat) -> str:
    """Text in which no call begins."""
    text = ANY_TEXT
    if format.syntax and format.tools and format.tool_choice == "none":
        text = lark.without(text, [SYNTAXES[format.syntax].opener])
        text = lark.without(text, bare_openers(format), before=ANY_SPACE)
    return f"{lark.terminal(text)}?"


def _calls(lark: Lark, format: ReplyFormat, before: str) -> str:
    """`before` is the text that may come before the first."""
    assert format.syntax
    opener = SYNTAXES[format.syntax].opener
    first = lark.until(before, opener)
    call = lark.rule(either(_call(lark, format, name) for name in format.tools))
    if format.syntax == "llama3":  # its template takes one call in a turn
        space = ANY_SPACE if before == ANY_TEXT else SPACE
        bare = (
            f'{lark.until(space, head)} " \\"parameters\\": " {_json(lark, format, name)} "}}"'
            for head, name in bare_openers(format).items()
        )
        return either([f"{first} {call}", *bare])
    if format.syntax in ("mistral_list", "granite"):
        others = f'(", " {call})*' if format.parallel else ""
        return f'{first} " "? "[" {call} {others} "]"'
    if not format.parallel:
        return f"{first} {call}"
    return f"{first} {call} ({lark.until(SPACE, opener)} {call})* {lark.terminal(SPACE)}?"


def _call(lark: Lark, format: ReplyFormat, name: str) -> str:
    """What comes after the opener."""
    schema, markup = format.tools[name], lark.markup
    if format.syntax == "gemma4":
        arguments = GemmaValues(lark, schema).value(schema)
        return f"{quoted(f'call:{name}')} {arguments} {markup('<tool_call|>')}"
    if format.syntax == "qwen_xml":
        head, tail = quoted(f"\n<function={name}>\n"), markup("</function>\n</tool_call>")
        return f"{head} {XmlValues(lark, schema).arguments()} {tail}"
    arguments = _json(lark, format, name)
    if format.syntax == "mistral":
        id = optional(f"{markup('[CALL_ID]')} {_CALL_ID}")
        return f"{quoted(name)} {id} {markup('[ARGS]')} {arguments}"
    key = "parameters" if format.syntax == "llama3" else "arguments"
    head = quoted(f'{{"name": "{name}", "{key}": ')
    if format.syntax == "hermes":
        return f'"\\n"? {head} {arguments} "}}" "\\n"? {markup("</tool_call>")}'
    if format.syntax == "mistral_list":
        arguments += " " + optional(f'", \\"id\\": \\"" {_CALL_ID} "\\""')
    return f'{head} {arguments} "}}"'


def _json(lark: Lark, format: ReplyFormat, name: str) -> str:
    return lark.rule(JsonValues(lark, format.tools[name]).arguments())


def _harmony(lark: Lark, format: ReplyFormat, value: str | None) -> str:
    """The prompt ends with the first message's role. A reply has one call at most."""
    markup, text = lark.markup, f"{lark.terminal(ANY_TEXT)}?"
    if format.state == "content":
        return text

    opens = markup("<|message|>")
    rest = f"{opens} {lark.until(ANY_TEXT, '<|end|>')} {markup('<|start|>assistant')}"

    def message(channel: str) -> str:
        return f"{markup('<|channel|>')} {quoted(channel)} {rest}"

    constrain = markup("<|constrain|>")
    as_json = optional(f'(" " | " "? {constrain}) "json"')
    answers = []
    if format.tool_choice != "required":
        answers.append(f'{markup("<|channel|>")} "final" {as_json} {opens} {value or text}')
    preamble = ""
    if format.tools and format.tool_choice != "none":
        preamble = "" if value else optional(message("commentary"))
        channel = f'{markup("<|channel|>")} "commentary"'
        for name in format.tools:
            to = quoted(f" to=functions.{name}")
            head = either([f"{to} {channel}", f"{channel} {to}"])
            answers.append(f"{head} {as_json} {opens} {_json(lark, format, name)}")
    thinking = optional(message("analysis")) if format.state == "start" else ""
    return f"{thinking} {preamble} {either(answers)}"
