"""Reads the messages of a chat request."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, structs

from rbln_cli.prompt.images.loading import ImageLoader
from rbln_cli.prompt.images.sources import other_medium
from rbln_cli.prompt.messages import OTHER_MEDIA, Message, read_messages
from rbln_cli.prompt.preprocessor import MAX_PROMPT_CHARACTERS
from rbln_cli.server import limits
from rbln_cli.server.fields import convert
from rbln_cli.server.limits import ApiError

Name = Annotated[str, Meta(max_length=limits.MAX_NAME_CHARACTERS)]


class _Function(Struct):
    name: Name
    arguments: str | dict[str, Any] = "{}"


class _ToolCall(Struct, kw_only=True):
    """Its other keys are dropped: clients add their own, such as `index` and `parsed_arguments`."""

    id: Name = ""
    type: Literal["function"] = "function"
    function: _Function


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[dict[str, Any]], Meta(max_length=limits.MAX_MESSAGES)] = ""
    name: Name | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: Name | None = None


class _Text(Struct):
    type: Literal["text"]
    text: str


class _Image(Struct):
    type: str
    image_url: str | dict[str, Any]


class _Url(Struct):
    url: str


def parse_messages(messages: list[dict[str, Any]]) -> list[Message]:
    checked = []
    for number, fields in enumerate(messages):
        fields.pop("parsed", None)  # the openai package adds this parsed copy of `content`
        prefix = f"messages[{number}]."
        message = structs.asdict(convert(fields, _Message, prefix))
        if "content" not in fields and message["role"] != "assistant":
            raise ApiError(f"{prefix}content: it is missing", f"{prefix}content")
        if isinstance(parts := message["content"], list):
            parts = enumerate(parts)
            message["content"] = [_parse_part(p, f"{prefix}content[{i}].") for i, p in parts]
        if message["role"] == "developer":
            message["role"] = "system"
        checked.append(message)
    calls = (call for message in checked for call in message["tool_calls"] or ())
    if sum(len(call.function.arguments) for call in calls) > MAX_PROMPT_CHARACTERS:
        limit = f"the limit of {MAX_PROMPT_CHARACTERS:,} characters"  # before they are parsed
        raise ApiError(f"the calls' arguments are past {limit}; drop earlier turns", "messages")
    loader = ImageLoader(limits.MAX_IMAGES, limits.MAX_PIXELS, takes_pdfs=False)
    return read_messages(checked, (), loader)


def _parse_part(fields: dict[str, Any], prefix: str) -> dict[str, str]:
    if (kind := str(fields.get("type"))) in OTHER_MEDIA:
        raise ApiError(other_medium(OTHER_MEDIA[kind], prefix.rstrip(".")), f"{prefix}type")
    if kind not in ("text", "image_url"):
        raise ApiError(f"{prefix}type must be 'text' or 'image_url'", f"{prefix}type")
    if fields["type"] == "text":
        return {"type": "text", "text": convert(fields, _Text, prefix).text}
    url = convert(fields, _Image, prefix).image_url
    url = url if isinstance(url, str) else convert(url, _Url, f"{prefix}image_url.").url
    if not url.startswith("data:"):
        raise ApiError(
            "an image must be a data: URL, as in data:image/png;base64,...; this server fetches "
            "no URL and reads no file",
            f"{prefix}image_url",
        )
    return {"type": "image", "url": url}
