"""The chat on a terminal: line editing, slash commands, and replies that Ctrl-C stops."""

import shlex
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import msgspec
from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.output import create_output

from rbln_cli.cli.common import interrupt
from rbln_cli.cli.common.attachments import read_files
from rbln_cli.cli.common.replies import print_pieces
from rbln_cli.cli.common.terminal import escape_controls, print_error, print_note
from rbln_cli.cli.common.typed_paths import dragged_paths, mentioned_images
from rbln_cli.engine import completion
from rbln_cli.engine.reply_stream import Piece
from rbln_cli.errors import RblnError, RequestError, suggest
from rbln_cli.prompt.attachments import Attachment, as_message
from rbln_cli.prompt.images.loading import LoadedImage, load_image, load_pages
from rbln_cli.prompt.pages import Pages, Ranges, parse_ranges
from rbln_cli.recipe.schema import BASE_NAMES
from rbln_cli.sampling import SAMPLING_KEYS
from rbln_cli.tasks.base.conversation import Chat
from rbln_cli.tasks.base.request import TaskRequest
from rbln_cli.tasks.base.streams import Stream
from rbln_cli.tasks.chat import Model

COMMANDS = {
    "/image": ("FILE...", "attach images, or a PDF's pages, to the next message"),
    "/file": ("FILE...", "attach the text of files or PDFs; after either, `--pages 1-3` chooses"),
    "/system": ("[TEXT]", "show or set the system prompt; `/system none` removes it"),
    "/adapter": ("[NAME]", "list the adapters, or choose one; `/adapter none` is the base model"),
    "/set": ("[KEY VALUE]", "show or change a sampling setting, such as `/set temperature 0.7`"),
    "/retry": ("", "answer the last message again"),
    "/save": ("FILE", "save the chat, images included"),
    "/load": ("FILE", "continue a saved chat"),
    "/stats": ("", "show the last reply's tokens and speed"),
    "/clear": ("", "forget the messages"),
    "/help": ("", "show this list"),
    "/exit": ("", "leave, as Ctrl-D does"),
}


def start_repl(
    model: Model, request: TaskRequest, flags: dict[str, Any], files: Sequence[Attachment]
) -> None:
    if files:  # one that is too long is refused now, and not after the user has typed
        with_files = replace(request, prompt=as_message(files, None))
        model.prompt_for(with_files, model.adapters.find(request.adapter))
    settings = {key: value for key, value in flags.items() if key not in ("images", "pages")}
    Repl(model.chat(**settings), list(map(load_image, request.images)), files).run()


class Repl:
    def __init__(
        self, chat: Chat, images: list[LoadedImage], files: Sequence[Attachment] = ()
    ) -> None:
        chat.model.prompts.check_images(images)
        self.chat = chat
        chat.splits_reasoning = True
        self.results: list[str] = []  # of the last reply's calls, until each has one
        self.images, self.files = images, files  # both go with the next message
        self.last: completion.Completion | None = None

    def run(self) -> None:
        interrupt.unwatch()
        output = create_output(sys.stderr)
        with suppress(AttributeError):
            output.enable_cpr = False  # type: ignore[attr-defined]  # not every terminal answers
        session: PromptSession[str] = PromptSession(
            output=output, completer=_Completer(), complete_while_typing=False
        )
        print_note("Type /help for commands. Ctrl-C stops a reply; Ctrl-D leaves.")
        for image in self.images:
            _announce(image)
        for file in self.files:
            _announce_file(file)
        while True:
            try:
                self.handle(session.prompt(self._prompt()))
            except EOFError:
                return
            except KeyboardInterrupt:
                continue
            except RblnError as error:
                print_error(str(error))

    def _prompt(self) -> str:
        if calls := self.chat.open_calls[len(self.results) :]:
            return escape_controls(f"Result of {calls[0]['function']['name']}: ")
        return ">>> "

    def handle(self, line: str) -> None:
        word, rest = _first_word(line)
        if word in COMMANDS or word == "/quit":
            if rest and word in ("/retry", "/stats", "/clear"):
                raise RequestError(f"{word} takes nothing after it; write it alone")
            command: Callable[[str], None] = getattr(self, f"_{word[1:]}", self._exit)
            command(rest.strip())
        elif word.startswith("/") and word[1:].isalpha():
            raise RequestError(f"unknown command '{word}'; {suggest(word, COMMANDS)}")
        elif word:
            self._send(line.removeprefix("/") if word[:2] == "//" else line)

    def _send(self, text: str) -> None:
        if self.chat.open_calls:
            self.results.append(text)
            if len(self.results) == len(self.chat.open_calls):
                results, self.results = self.results, []
                self._show(self.chat.stream_results(*results))
            return
        self._hint_at_images(text)
        stream = self.chat.stream(as_message(self.files, text), self.images)
        before = self.chat.messages
        try:
            self._show(stream)
        finally:
            if self.chat.messages is not before:
                self.images, self.files = [], []

    def _hint_at_images(self, text: str) -> None:
        sent = [image for message in self.chat.messages for image in message.images]
        shown = {image.name.partition(" (page ")[0] for image in (*sent, *self.images)}
        for name in mentioned_images(text):
            if name in shown:
                continue
            advice = f"to show it the image, write /image {shlex.quote(name)} and ask again"
            if not self.chat.model.manifest.vision:
                advice = "it reads only text, and /image needs a vision model"
            print_note(f"The model is given only the name {name}; {advice}")

    def _show(self, stream: Stream) -> None:
        self.results = []
        try:
            with stream:
                print_pieces(_without_first_spaces(stream.events()), sys.stdout, escape_controls)
                self.last = stream.result()
        except KeyboardInterrupt:
            print(flush=True)
            print_note("Stopped")
            return
        print(flush=True)
        if self.last.finish_reason == "length":
            print_note("The reply was cut off at the token limit; /set max_new_tokens changes it")

    def _image(self, rest: str) -> None:
        paths, ranges = _paths_and_pages(_required(rest, "/image"))
        sources = [Pages(path, ranges) if ranges else path for path in paths]
        images = [page for source in sources for page in load_pages(source)]
        self.chat.model.prompts.check_images(self.images + images)
        self.images += images
        for image in images:
            _announce(image)

    def _file(self, rest: str) -> None:
        paths, ranges = _paths_and_pages(_required(rest, "/file"))
        files = read_files(["./-" if path == "-" else path for path in paths], ranges)
        self.files = [*self.files, *files]
        for file in files:
            _announce_file(file)

    def _system(self, rest: str) -> None:
        if rest:
            self.chat.set(system="" if rest == "none" else rest)
        system = self.chat.settings.get("system", self.chat.model.recipe_generation.system)
        print_note(f"System prompt: {system}" if system else "There is no system prompt")

    def _adapter(self, rest: str) -> None:
        names = list(self.chat.model.manifest.adapters)
        if rest:
            name = rest if rest in (*names, *BASE_NAMES) else _one_path(rest)
            self.chat.set(adapter=None if name in BASE_NAMES else name)
        print_note(f"Adapter: {self.chat.settings.get('adapter', 'none')}")
        if not rest:
            print_note(f"Choose from {', '.join([*names, 'none'])}, or name a PEFT folder")

    def _set(self, rest: str) -> None:
        if rest:
            if "=" in rest.split()[0]:
                rest = rest.replace("=", " ", 1)
            key, value = _first_word(rest)
            key, value = key.lstrip("-").replace("-", "_"), value.removeprefix("= ")
            known = (*SAMPLING_KEYS, "max_image_tokens")
            if key not in known:
                raise RequestError(f"unknown setting '{key}'; {suggest(key, known)}")
            if not value:
                raise RequestError(f"write /set {key} VALUE, or /set {key} default")
            change: Any = {key: None if value == "default" else value}
            self.chat.set(**change)
        settings = msgspec.to_builtins(self.chat.model.sampling(self.chat.request()))
        if budget := self.chat.settings.get("max_image_tokens"):
            settings["max_image_tokens"] = budget
        print_note(", ".join(f"{key} {value}" for key, value in settings.items()))

    def _retry(self, rest: str) -> None:
        before = len(self.chat.messages)
        self._show(self.chat.retry())
        if len(self.chat.messages) > before:  # a stopped message, which took its images along
            sent = self.chat.messages[-2].images
            self.images = [image for image in self.images if image not in sent]
            self.files = []

    def _save(self, rest: str) -> None:
        self.chat.save(path := _one_path(_required(rest, "/save")))
        print_note(f"Saved {len(self.chat.messages)} messages to {path}")

    def _load(self, rest: str) -> None:
        self.chat.load(path := _one_path(_required(rest, "/load")))
        dropped = ", and dropped what you had attached" if self.images or self.files else ""
        self.images, self.files, self.results = [], [], []
        print_note(f"Loaded {len(self.chat.messages)} messages from {path}{dropped}")

    def _stats(self, rest: str) -> None:
        if self.last is None:
            raise RequestError("there has been no reply yet")
        usage, timings = self.last.usage, self.last.timings
        print_note(
            f"Prompt: {usage.prompt_tokens} tokens ({usage.image_tokens} image, "
            f"{usage.cached_tokens} cached), of {self.chat.model.decoder.max_seq_len}\n"
            f"First token: {timings.ttft_ms:.0f} ms (vision {timings.vision_ms:.0f} ms)\n"
            f"Reply: {usage.completion_tokens} tokens at {timings.decode_tokens_per_s:.1f} tokens/s"
        )

    def _clear(self, rest: str) -> None:
        self.chat.clear()
        self.images, self.files, self.results = [], [], []
        print_note("Cleared")

    def _help(self, rest: str) -> None:
        for name, (arguments, meaning) in COMMANDS.items():
            print_note(f"{f'{name} {arguments}':20}{meaning}")
        print_note("Start a message with // to send a leading slash.")

    def _exit(self, rest: str) -> None:
        raise EOFError


def _first_word(text: str) -> tuple[str, str]:
    """The word, and the rest of the text."""
    words = text.split(None, 1)
    return words[0] if words else "", words[1] if len(words) > 1 else ""


def _announce(image: LoadedImage) -> None:
    print_note(f"Attached {image.name} ({image.image.width}x{image.image.height})")


def _announce_file(file: Attachment) -> None:
    print_note(f"Attached {file.name} ({len(file.text):,} characters)")


def _without_first_spaces(pieces: Iterable[Piece]) -> Iterator[Piece]:
    has_begun = False
    for piece in pieces:
        if isinstance(piece, str) and not has_begun:
            piece = piece.lstrip()
            has_begun = bool(piece)
        yield piece


def _paths_and_pages(text: str) -> tuple[list[str], Ranges | None]:
    paths, flag, pages = text.partition(" --pages")
    return dragged_paths(paths), parse_ranges(pages.lstrip("= ")) if flag else None


def _required(rest: str, command: str) -> str:
    if not rest:
        raise RequestError(f"write {command} {COMMANDS[command][0]}")
    return rest


def _one_path(text: str) -> str:
    paths = dragged_paths(text)
    return paths[0] if len(paths) == 1 else text


class _Completer(Completer):
    def get_completions(self, document: Document, event: CompleteEvent) -> Iterable[Completion]:
        word, space, rest = document.text_before_cursor.partition(" ")
        if word.startswith("/") and not space:
            return [Completion(name, -len(word)) for name in COMMANDS if name.startswith(word)]
        if word in ("/image", "/file", "/save", "/load", "/adapter"):
            return PathCompleter(expanduser=True).get_completions(Document(rest), event)
        return []
