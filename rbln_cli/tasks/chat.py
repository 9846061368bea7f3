"""A loaded artifact that generates text."""

import time
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING, Any, Self, Unpack
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from rbln_cli.artifact.lora import Lora
from rbln_cli.engine import generation_config
from rbln_cli.engine.grammar import Constraint, Grammars
from rbln_cli.engine.job import Floats, Job, Probe
from rbln_cli.engine.protocols import Runner
from rbln_cli.engine.reply import Completion, Reply
from rbln_cli.engine.rules import Rules
from rbln_cli.errors import RequestError
from rbln_cli.progress import SILENT
from rbln_cli.prompt.builder import PromptBuilder
from rbln_cli.prompt.record import Prompt
from rbln_cli.sampling import Sampling
from rbln_cli.tasks.base import request
from rbln_cli.tasks.base.model import LoadedModel
from rbln_cli.tasks.base.request import Inputs, Request, Settings

if TYPE_CHECKING:
    from rbln_cli.tasks.base.conversation import Chat

# Results that may wait for an earlier, slower request before no more are read, for each batch row.
LOOKAHEAD = 64
MAX_NOTES = 64  # different ones about requests; each is said once


@dataclass(frozen=True)
class Forward:
    logits: Floats  # [positions, vocab_size]
    # Each [positions, hidden_size]. The last is after the final norm. It stands alone unless the
    # recipe has `output_hidden_states`; then the list is transformers', from the embeddings on.
    hidden_states: list[Floats]


class Stream(Iterator[str]):
    """A reply's text, piece by piece. Closing it, or dropping it, cancels the reply."""

    def __init__(
        self, pieces: Generator[str, None, None], completion: Callable[[], Completion]
    ) -> None:
        self._pieces, self._completion = pieces, completion

    def __next__(self) -> str:
        return next(self._pieces)

    def close(self) -> None:
        self._pieces.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def result(self) -> Completion:
        """Finishes the reply, unless it was closed, and gives its record."""
        deque(self._pieces, maxlen=0)
        return self._completion()


class Model(LoadedModel[Runner]):
    """Threads may share one. Their requests are then batched, and each gets its own answer."""

    USAGE = '-p "What is this?" [--image cat.jpg]'
    METHOD = "generate"
    FIELDS = tuple(Request.__annotations__)

    def _open(self) -> None:
        artifact, decoder = self.artifact, self.manifest.decoder
        assert decoder
        self.prompts, self.decoder = PromptBuilder(artifact), decoder
        stored = generation_config.load(artifact, self.progress)
        config = generation_config.honoured(stored)
        self._checkpoint_sampling = generation_config.sampling(config)
        self._samples = bool(config.get("do_sample"))
        # Fine-tuning often changes the tokenizer's end token, and leaves the model's as it was.
        self.rules = Rules.read(stored).ending_at(self.prompts.end_id)
        self._abandoned: deque[Job] = deque()
        self._builders: WeakKeyDictionary[Lora, PromptBuilder] = WeakKeyDictionary()
        self._noted: set[str] = set()

    def generate(self, prompt: str | None = None, **inputs: Unpack[Inputs]) -> Completion:
        return self.stream(prompt, **inputs).result()

    def stream(self, prompt: str | None = None, **inputs: Unpack[Inputs]) -> Stream:
        """A bad request is refused here. The work is done as the stream is read."""
        reply = self.prepare({"prompt": prompt, **inputs})
        return Stream(self.pieces(reply), reply.completion)

    def generate_batch(
        self, requests: Iterable[Request | str | RequestError | None], **defaults: Unpack[Inputs]
    ) -> Iterator[Completion | RequestError]:
        """Runs requests side by side, and yields their results in order. A request that fails
        yields its error, and the rest go on.

        It reads only a little ahead. A source with nothing ready may yield None, to let those in
        hand advance.
        """
        queue: deque[Reply | RequestError] = deque()
        active: list[Reply] = []
        most = self.runner.batch_size

        def work() -> Iterator[Completion | RequestError]:
            if active:
                self.step()
                active[:] = [reply for reply in active if not reply.finished]
            while queue and queue[0] not in active:
                head = queue.popleft()
                yield head if isinstance(head, RequestError) else head.error or head.completion()

        try:
            for item in requests:
                if item is None:
                    yield from work()
                    continue
                queue.append(job := self._prepare_or_fail(item, defaults))
                if isinstance(job, Reply):
                    active.append(job)
                    self.submit(job)
                while len(active) >= most or len(queue) >= LOOKAHEAD * most:
                    yield from work()
            while queue:
                yield from work()
        finally:
            self._abandoned.extend(active)

    run_batch = generate_batch

    def chat(self, **settings: Unpack[Settings]) -> "Chat":
        from rbln_cli.tasks.base.conversation import Chat

        return Chat(self, **settings)

    def forward(
        self,
        prompt: str | None = None,
        *,
        positions: Sequence[int] | None = None,
        **inputs: Unpack[Inputs],
    ) -> Forward:
        """The logits and hidden states at each position of a prompt, or at those listed."""
        built = self.build_prompt(prompt, **inputs)
        length = len(built.token_ids)
        asked = range(length) if positions is None else positions
        if not len(asked) or not all(-length <= position < length for position in asked):
            raise RequestError(f"positions must lie within the prompt's {length} tokens")
        rows = {p: row for row, p in enumerate(dict.fromkeys(p % length for p in asked))}
        lora = self.adapters.find(inputs.get("adapter"))
        outputs = self.probe(
            Probe(built, lora, list(rows), ("logits", "hidden_states", "last_hidden_state"))
        )
        if len(rows) < len(asked):
            outputs = {
                name: out[[rows[p % length] for p in asked]] for name, out in outputs.items()
            }
        return Forward(outputs.pop("logits"), list(outputs.values()))

    def build_prompt(self, prompt: str | None = None, **inputs: Unpack[Inputs]) -> Prompt:
        """The text and token ids that the model would be given."""
        fields = request.given_fields({"prompt": prompt, **inputs})
        return self._build(self._builder(self.adapters.find(fields.get("adapter"))), fields)

    def _builder(self, lora: Lora | None) -> PromptBuilder:
        if lora is None or lora.chat is None:
            return self.prompts
        if lora not in self._builders:
            self._builders[lora] = self.prompts.with_format(lora.chat)
        return self._builders[lora]

    def _build(self, builder: PromptBuilder, fields: Mapping[str, Any]) -> Prompt:
        prompt = request.build_prompt(builder, fields, self.defaults.get("system"))
        for note in prompt.notes:
            if note not in self._noted and len(self._noted) < MAX_NOTES:
                self._noted.add(note)
                self.progress.note(note)
                if self.progress is SILENT:
                    warnings.warn(note, stacklevel=2)
        return prompt

    def sampling(self, fields: Mapping[str, Any]) -> Sampling:
        """The settings that a request with these fields would run with."""
        found = request.resolve_sampling(
            self._checkpoint_sampling, self._samples, self.defaults, fields
        )
        if fields.get("json_schema") is None:
            return found
        if early := next((key for key in ("stop", "ignore_eos") if fields.get(key)), None):
            raise RequestError(f"a reply to a JSON Schema ends where its value does; drop {early}")
        return replace(found, stop=None, ignore_eos=None)

    def constraint(self, schema: Any, end_ids: tuple[int, ...] | None = None) -> Constraint | None:
        """`end_ids` may end a value that could also go on, as a number can."""
        if schema is None:
            return None
        end_ids = end_ids or self.rules.end_ids
        if self._grammars(end_ids).has_ended:  # killed, as for want of memory
            del self._grammars
        return self._grammars(end_ids).constraint(schema)

    @cached_property
    def _grammars(self) -> Callable[[tuple[int, ...]], Grammars]:
        if (tokenizer := self.prompts.tokenizer) is None:
            raise RequestError("this model was compiled without a tokenizer, which a schema needs")
        size, artifact = max(tokenizer.size, self.decoder.vocab_size), self.artifact
        return cache(lambda end_ids: Grammars(artifact.text("tokenizer.json"), size, end_ids))

    def parse(self, fields: Mapping[str, Any]) -> Mapping[str, Any]:
        return fields

    def prepare(self, given: Mapping[str, Any]) -> Reply:
        return self.prepare_choices(given, 1, time.perf_counter())[0]

    def prepare_choices(self, given: Mapping[str, Any], count: int, started: float) -> list[Reply]:
        """Replies to one prompt. Each has the seed after that of the one before."""
        fields = request.given_fields(given)
        sampling, lora = self.sampling(fields), self.adapters.find(fields.get("adapter"))
        builder = self._builder(lora)
        prompt, rules = self._build(builder, fields), self.rules
        if builder is not self.prompts:
            rules = rules.ending_at(builder.end_id)
        common = (builder.tokenizer, rules, self.decoder.max_seq_len, started)
        seeds = [None if sampling.seed is None else sampling.seed + n for n in range(count)]
        schema = fields.get("json_schema")  # a reply must not keep the images
        constraint = partial(self.constraint, schema, rules.end_ids)
        return [
            Reply(prompt, lora, replace(sampling, seed=seed), *common, constraint) for seed in seeds
        ]

    def _prepare_or_fail(
        self, item: Request | str | RequestError, defaults: Mapping[str, Any]
    ) -> Reply | RequestError:
        if isinstance(item, RequestError):
            return item
        try:
            return self.prepare(
                {**defaults, **({"prompt": item} if isinstance(item, str) else item)}
            )
        except RequestError as error:
            return error.with_traceback(None)

    def submit(self, job: Job) -> None:
        with self._lock:
            self.runner.submit(job)

    def abandon(self, job: Job) -> None:
        """It is cancelled at the next step. A stream can be dropped inside one, by the garbage
        collector."""
        if not job.finished:
            self._abandoned.append(job)

    def step(self) -> None:
        with self._lock:
            while self._abandoned:
                self.runner.cancel(self._abandoned.popleft())
            self.runner.step()

    def finish(self, job: Job) -> None:
        try:
            while not job.finished:
                self.step()
        finally:
            self.abandon(job)
        if job.error:
            raise job.error

    def _read_prompt(self, job: Job) -> None:
        if job.prompt.tiles:
            with self.progress.task("Looking at the image", 1) as update:
                while not (job.finished or job.prefill_share or job.vision_share == 1):
                    self.step()
                    update(job.vision_share)
        with self.progress.task("Reading the prompt", 1) as update:
            while not job.finished and job.prefill_share < 1:
                self.step()
                update(job.prefill_share)

    def pieces(self, reply: Reply) -> Generator[str, None, None]:
        try:
            self.submit(reply)
            self._read_prompt(reply)
            shown = 0
            while not reply.finished or shown < len(reply.pieces):
                if shown < len(reply.pieces):
                    shown += 1
                    yield reply.pieces[shown - 1]
                else:
                    self.step()
            if reply.error:
                raise reply.error
        finally:
            self.abandon(reply)

    def probe(self, probe: Probe) -> dict[str, Floats]:
        self.submit(probe)
        self.finish(probe)
        return probe.outputs
