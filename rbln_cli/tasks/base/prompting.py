"""Chooses how a chat request becomes a prompt: from messages, text, token ids or embeddings."""

from dataclasses import replace

from rbln_cli.errors import RequestError
from rbln_cli.prompt.attachments import as_message
from rbln_cli.prompt.builder import PromptBuilder
from rbln_cli.prompt.images.loading import ImageLoader, LoadedImage
from rbln_cli.prompt.inputs import Prompt
from rbln_cli.prompt.messages import Message
from rbln_cli.prompt.tools import TemplateOptions
from rbln_cli.recipe.schema import Generation
from rbln_cli.sampling import template_variables
from rbln_cli.tasks.base.request import TaskRequest

DEFAULT_PROMPT = "Describe this image."
_SOURCES = ("prompt", "messages", "prompt_token_ids", "inputs_embeds")
_RESERVED = {"messages", "tools", "add_generation_prompt", "continue_final_message"}


def template_options(request: TaskRequest, recipe: Generation) -> TemplateOptions:
    variables = template_variables(recipe, request.sampling)
    if reserved := _RESERVED & variables.keys():
        raise RequestError(
            f"chat_template_kwargs cannot have '{min(reserved)}', which the request itself sets"
        )
    if request.continue_final_message:
        if request.messages is None:
            raise RequestError("continue_final_message goes on with the last of some messages")
        if request.json_schema is not None or request.tool_choice.mode == "required":
            raise RequestError(
                "a JSON Schema or a required call holds a reply from its start, so it cannot go "
                "with continue_final_message; drop one"
            )
    return TemplateOptions(request.tools, variables, request.continue_final_message)


def build_prompt(builder: PromptBuilder, request: TaskRequest, recipe: Generation) -> Prompt:
    builder = builder.with_image_budget(request.max_image_tokens)
    images = ImageLoader().read_all(request.images)
    if request.files:
        if any(getattr(request, key) is not None for key in _SOURCES[1:]):
            raise RequestError("files go before a prompt; with messages, put their text in one")
        request = replace(request, prompt=as_message(request.files, request.prompt, request.raw))
    prompt = _from_source(builder, request, images, recipe)
    shown = images + [image for message in request.messages or () for image in message.images]
    notes = builder.image_notes(shown, request.max_image_tokens)
    notes += [file.note for file in request.files if file.note]
    skips_template = request.raw or (request.prompt is None and not (request.messages or images))
    if skips_template and not prompt.is_chat and template_variables(request.sampling):
        notes.append("The chat template is skipped, so think and its variables have no effect")
    return replace(prompt, notes=(*prompt.notes, *notes))


def _from_source(
    builder: PromptBuilder,
    request: TaskRequest,
    images: list[LoadedImage],
    recipe: Generation,
) -> Prompt:
    sources = [key for key in _SOURCES if getattr(request, key) is not None]
    if len(sources) > 1 or not (sources or images):
        found = f"not {' and '.join(sources)}" if sources else "and this one has none"
        raise RequestError(f"a request has one of prompt, messages or prompt_token_ids, {found}")

    if request.messages is not None:
        return _from_messages(builder, list(request.messages), request, recipe)
    if request.prompt_token_ids is not None:
        prompt = builder.from_ids(request.prompt_token_ids, images)
    elif request.inputs_embeds is not None:
        if images:
            raise RequestError("inputs_embeds is the whole prompt, and takes no images")
        prompt = builder.from_embeddings(request.inputs_embeds)
    elif request.raw:
        if request.system:
            raise RequestError("a raw prompt has no template to put a system prompt in; drop one")
        return builder.from_raw_text(request.prompt or "", images)
    else:
        text = request.prompt
        if text is None:
            text = DEFAULT_PROMPT if builder.template else ""
        return _from_messages(builder, [Message("user", (*images, text))], request, recipe)
    note = f"The system prompt has no effect beside {sources[0]}, which are the whole prompt"
    return replace(prompt, notes=(note,)) if request.system else prompt


def _from_messages(
    builder: PromptBuilder, messages: list[Message], request: TaskRequest, recipe: Generation
) -> Prompt:
    notes = ["raw has no effect on messages, which need the template"] if request.raw else []
    system = recipe.system if request.system is None else request.system
    if system and messages[0].role != "system":
        messages.insert(0, Message("system", (system,)))
    elif request.system:
        notes.append("The messages have their own system prompt, which is used instead")
    prompt = builder.from_messages(messages, template_options(request, recipe))
    return replace(prompt, notes=(*prompt.notes, *notes))
