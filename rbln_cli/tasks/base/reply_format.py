"""Decides, from a request and its chat template, how the reply is parsed and what holds it."""

import re

from msgspec import structs

from rbln_cli.engine.markup.format import HARMONY, ReplyFormat, find_format, marker_ids
from rbln_cli.engine.markup.schemas import closed
from rbln_cli.errors import RequestError
from rbln_cli.prompt.builder import PromptBuilder
from rbln_cli.prompt.inputs import Prompt
from rbln_cli.prompt.tools import TemplateOptions, callable_tools
from rbln_cli.tasks.base.request import TaskRequest

_ABOUT_THINKING = re.compile("think|reasoning")  # as in enable_thinking and reasoning_effort


def reply_format(
    builder: PromptBuilder, request: TaskRequest, options: TemplateOptions, prompt: Prompt
) -> tuple[ReplyFormat | None, list[str]]:
    """None leaves the reply as plain text. The list has notes for the user.

    Thinking stays in the text, where programs have always found it, unless the request speaks of it
    or gives tools. Harmony's is always parsed, since only special tokens tell it from the answer.
    """
    tools = callable_tools(request.tools, request.tool_choice)
    template = builder.template_for(options) if prompt.is_chat else None
    found = find_format(template.source) if template else None
    notes = []
    if tools and not (found and found.syntax and template and template.shows_tools):
        cause = "the chat template has no tools" if template else "there is no chat template"
        if template and template.shows_tools:
            cause = "this model writes calls in a way that rbln cannot parse"
        if request.tool_choice.mode == "required":
            raise RequestError(f"tool_choice asks for a call, and {cause}; use another model")
        notes.append(f"Tools are offered, and {cause}; the reply is only text")
        tools = ()
    is_asked = request.splits_reasoning or any(map(_ABOUT_THINKING.search, options.variables))
    splits_thinking = found and found.thinking and (is_asked or request.tools)
    if not found or not (tools or splits_thinking or found.syntax == HARMONY):
        return None, notes
    is_json = request.json_schema is not None
    mode = request.tool_choice.mode
    if tools and is_json and mode == "required":
        notes.append("The JSON Schema has no effect, since tool_choice asks for a call")
    if tools and is_json and mode == "auto" and found.syntax == "llama3":
        raise RequestError(
            "this model writes a call as bare JSON, which cannot be told from a reply to a JSON "
            "Schema; drop the schema or the tools, or set tool_choice"
        )
    continued = request.messages[-1].text if options.continues and request.messages else None
    assert builder.tokenizer  # which made the prompt
    format = structs.replace(
        found,
        special=marker_ids(builder.tokenizer.special),
        state=found.state_after(prompt.text, continued),
        continues=continued is not None,
        tools={tool.name: closed(tool.parameters) for tool in tools},
        tool_choice=mode if tools else "auto",
        parallel=request.parallel_tool_calls and request.tool_choice.name is None,
        is_json=is_json,
    )
    return format, notes
