"""Turns a request into a job for the engine, and steps the engine until the reply is done."""

import time
from collections import deque
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any
from weakref import WeakKeyDictionary

from msgspec import structs

from rbln_cli.artifact.lora import Lora
from rbln_cli.engine import generation_config
from rbln_cli.engine.completion import Completion
from rbln_cli.engine.grammar import Constraint, GrammarCompiler
from rbln_cli.engine.job import Floats, ForwardJob, Job
from rbln_cli.engine.logits_processors import GenerationRules
from rbln_cli.engine.markup.format import ReplyFormat
from rbln_cli.engine.protocols import Runner
from rbln_cli.engine.reply import Reply
from rbln_cli.engine.reply_stream import Piece
from rbln_cli.errors import RequestError, suggest
from rbln_cli.prompt.builder import PromptBuilder
from rbln_cli.prompt.images.loading import ImageLoader
from rbln_cli.prompt.inputs import Prompt
from rbln_cli.prompt.preprocessor import check_vocabulary
from rbln_cli.prompt.tools import callable_tools
from rbln_cli.sampling import Sampling, resolve_sampling
from rbln_cli.tasks.base.model import BatchItem, LoadedModel, result_or_error
from rbln_cli.tasks.base.prompting import build_prompt, template_options
from rbln_cli.tasks.base.reply_format import reply_format
from rbln_cli.tasks.base.request import EMPTY_REQUEST, TaskRequest, parse_request
from rbln_cli.tasks.base.streams import Stream

LOOKAHEAD = 64  # results that may wait for an earlier, slower request, for each row of the batch


class TextGenerator(LoadedModel[Runner]):
    """The methods stand in the order in which a request meets them."""

    def _open(self) -> None:
        assert self.manifest.decoder
        self.decoder = self.manifest.decoder
        self.prompts = PromptBuilder(self.artifact)
        stored = generation_config.load(self.artifact, self.progress, has_beams=False)
        config = generation_config.honoured(stored)
        self._checkpoint_sampling = generation_config.sampling(config)
        self._do_sample = bool(config.get("do_sample"))
        # Fine-tuning often changes the tokenizer's end token, and leaves the model's as it was.
        self.rules = GenerationRules.read(stored).with_end_ids(self.prompts.end_id)
        self._deferred: deque[Callable[[], None]] = deque()  # until the next step
        self._adapter_prompts: WeakKeyDictionary[Lora, PromptBuilder] = WeakKeyDictionary()

    def parse(
        self, fields: Mapping[str, Any], defaults: TaskRequest = EMPTY_REQUEST
    ) -> TaskRequest:
        for key in fields:
            if key not in self.task.fields:
                raise RequestError(f"unknown field '{key}'; {suggest(key, self.task.fields)}")
        return parse_request(fields, defaults)

    def prepare_defaults(self, defaults: TaskRequest) -> TaskRequest:
        """The images come back decoded, so that a batch decodes them once."""
        super().prepare_defaults(defaults)
        self.sampling(defaults)
        self.constraint(defaults.json_schema)
        if defaults.tools:
            callable_tools(defaults.tools, defaults.tool_choice)
        self.prompts.with_image_budget(defaults.max_image_tokens)
        return replace(defaults, images=tuple(ImageLoader().read_all(defaults.images)))

    def stream_request(self, request: TaskRequest) -> Stream:
        """A bad request is refused here. The work is done as the stream is read."""
        reply = self.prepare(request)
        return Stream(self.pieces(reply), reply.completion)

    def prepare(self, request: TaskRequest) -> Reply:
        return self.prepare_choices(request, 1, time.perf_counter())[0]

    def prepare_choices(self, request: TaskRequest, count: int, started: float) -> list[Reply]:
        """The jobs for `count` replies to one prompt. Their seeds are consecutive."""
        sampling = self.sampling(request)
        lora = self.adapters.find(request.adapter)
        prompt = self.prompt_for(request, lora)
        builder, rules = self._prompt_builder(lora), self.rules
        if builder is not self.prompts:
            rules = rules.with_end_ids(builder.end_id)
        options = template_options(request, self.recipe_generation)
        format, notes = reply_format(builder, request, options, prompt)
        self._note_once(*notes)
        prompt = replace(prompt, notes=(*prompt.notes, *notes))
        if format and format.tools and sampling.ignore_eos:
            raise RequestError("a reply ends with its calls, so tools cannot go with ignore_eos")
        constraint = partial(self.constraint, request.json_schema, rules.end_ids, format)
        make_reply = partial(
            Reply,
            tokenizer=builder.tokenizer,
            rules=rules,
            max_seq_len=self.decoder.max_seq_len,
            started=started,
            make_constraint=constraint,
            format=format,
        )
        seeds = [None if sampling.seed is None else sampling.seed + n for n in range(count)]
        return [make_reply(prompt, lora, structs.replace(sampling, seed=seed)) for seed in seeds]

    def sampling(self, request: TaskRequest = EMPTY_REQUEST) -> Sampling:
        """The request's settings, over the recipe's, over the checkpoint's."""
        layers = (self.recipe_generation, request.sampling)
        sampling = resolve_sampling(self._checkpoint_sampling, self._do_sample, *layers)
        check_vocabulary([*map(int, sampling.logit_bias or ())], self.decoder.vocab_size)
        if request.json_schema is None:
            return sampling
        if request.sampling.stop or request.sampling.ignore_eos:
            key = "stop" if request.sampling.stop else "ignore_eos"
            raise RequestError(f"a reply to a JSON Schema ends where its value does; drop {key}")
        return structs.replace(sampling, stop=None, ignore_eos=None)

    def prompt_for(self, request: TaskRequest, lora: Lora | None) -> Prompt:
        prompt = build_prompt(self._prompt_builder(lora), request, self.recipe_generation)
        self._note_once(*prompt.notes)
        return prompt

    def _prompt_builder(self, lora: Lora | None) -> PromptBuilder:
        """An adapter may bring its own chat template."""
        if lora is None or lora.chat is None:
            return self.prompts
        if lora not in self._adapter_prompts:
            self._adapter_prompts[lora] = self.prompts.with_format(lora.chat)
        return self._adapter_prompts[lora]

    def constraint(
        self,
        schema: dict[str, Any] | None,
        end_ids: tuple[int, ...] | None = None,
        format: ReplyFormat | None = None,
    ) -> Constraint | None:
        """`end_ids` may end a value that could also go on, as a number can."""
        if schema is None and not (format and format.tools):
            return None
        end_ids = end_ids or self.rules.end_ids
        if self._grammars(end_ids).has_ended:  # its process was killed, as for lack of memory
            del self._grammars
        return self._grammars(end_ids).constraint(schema, format)

    @cached_property
    def _grammars(self) -> Callable[[tuple[int, ...]], GrammarCompiler]:
        if (tokenizer := self.prompts.tokenizer) is None:
            raise RequestError("this model was compiled without a tokenizer, which a schema needs")
        size, artifact = max(tokenizer.size, self.decoder.vocab_size), self.artifact
        return cache(
            lambda end_ids: GrammarCompiler(artifact.text("tokenizer.json"), size, end_ids)
        )

    def pieces(self, reply: Reply) -> Generator[Piece, None, None]:
        """Runs one reply, and yields its pieces as they are decoded."""
        try:
            self.submit(reply)
            self._prefill(reply)
            for piece in _follow(reply):
                if piece is None:
                    self.step()
                else:
                    yield piece
        finally:
            self.abandon(reply)

    async def async_pieces(self, reply: Reply) -> AsyncGenerator[Piece, None]:
        """The same, with each step in a thread. Nothing here waits for the lock."""
        import asyncio

        try:
            self._deferred.append(lambda: self.runner.submit(reply))
            for piece in _follow(reply):
                if piece is None:
                    await asyncio.to_thread(self.step)
                else:
                    yield piece
        finally:
            self.abandon(reply)

    def submit(self, job: Job) -> None:
        with self._lock:
            self.runner.submit(job)

    def _prefill(self, job: Job) -> None:
        if job.prompt.tiles:
            with self.progress.task("Encoding the image", 1) as update:
                while not (job.finished or job.prefill_progress or job.vision_progress == 1):
                    self.step()
                    update(job.vision_progress)
        with self.progress.task("Prefilling the prompt", 1) as update:
            while not job.finished and job.prefill_progress < 1:
                self.step()
                update(job.prefill_progress)

    def step(self) -> None:
        with self._lock:
            while self._deferred:
                self._deferred.popleft()()
            self.runner.step()

    def abandon(self, job: Job) -> None:
        """Cancels a job at the next step: the garbage collector may drop a stream inside a step."""
        if not job.finished:
            self._deferred.append(lambda: self.runner.cancel(job))

    def finish(self, job: Job) -> None:
        try:
            while not job.finished:
                self.step()
        finally:
            self.abandon(job)
        if job.error:
            raise job.error

    def run_forward(self, job: ForwardJob) -> dict[str, Floats]:
        self.submit(job)
        self.finish(job)
        return job.outputs

    def run_requests(self, requests: Iterable[BatchItem]) -> Iterator[Completion | RequestError]:
        queue: deque[Reply | RequestError] = deque()  # in the order of their results
        running: list[Reply] = []
        batch_size = self.runner.batch_size

        def step() -> Iterator[Completion | RequestError]:
            if running:
                self.step()
                running[:] = [reply for reply in running if not reply.finished]
            while queue and queue[0] not in running:
                head = queue.popleft()
                yield head if isinstance(head, RequestError) else head.error or head.completion()

        try:
            for item in requests:
                if item is None:
                    yield from step()
                    continue
                job = result_or_error(self.prepare, item) if isinstance(item, TaskRequest) else item
                queue.append(job)
                if isinstance(job, Reply):
                    job.is_interactive = False
                    running.append(job)
                    self.submit(job)
                while len(running) >= batch_size or len(queue) >= LOOKAHEAD * batch_size:
                    yield from step()
            while queue:
                yield from step()
        finally:
            for reply in running:
                self.abandon(reply)


def _follow(reply: Reply) -> Iterator[Piece | None]:
    """Each of its pieces, and None whenever the engine must step for there to be more."""
    sent = 0
    while not reply.finished or sent < len(reply.pieces):
        if sent < len(reply.pieces):
            sent += 1
            yield reply.pieces[sent - 1]
        else:
            yield None
    if reply.error:
        raise reply.error
