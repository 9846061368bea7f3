"""The task summarize: a text is encoded once, and beam search decodes its summary."""

import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Unpack

import msgspec

from rbln_cli.artifact.lora import Lora
from rbln_cli.engine import generation_config
from rbln_cli.engine.beams import BeamSearch
from rbln_cli.engine.completion import Completion, Timings, Usage, token_logprobs
from rbln_cli.engine.job import Floats
from rbln_cli.engine.logits_processors import GenerationRules
from rbln_cli.engine.protocols import Seq2Seq
from rbln_cli.errors import RequestError
from rbln_cli.prompt.inputs import TextInput
from rbln_cli.sampling import SEARCH_KEYS, Search, SearchFields, resolve_sampling
from rbln_cli.tasks.base.encoder import EncoderModel
from rbln_cli.tasks.base.model import BatchItem, result_or_error
from rbln_cli.tasks.base.request import EMPTY_REQUEST, AdapterName, TaskRequest
from rbln_cli.tasks.base.task import CardExample, Display, InputNames, Task

LOOKAHEAD = 64  # results that may wait for an earlier, slower one


class SummaryFields(SearchFields, total=False):
    prompt_token_ids: Sequence[int] | None
    truncate: bool
    adapter: AdapterName | None


@dataclass(eq=False)
class _Summary:
    text_input: TextInput
    lora: Lora | None
    search: BeamSearch
    rules: GenerationRules
    started: float
    first_token_at: float = 0.0
    result: Completion | RequestError | None = None


class Summarizer(EncoderModel[Seq2Seq, Completion]):
    def _open(self) -> None:
        super()._open()
        stored = generation_config.load(self.artifact, self.progress, has_beams=True)
        self._config, self._rules = generation_config.honoured(stored), GenerationRules.read(stored)
        self._waiting: deque[_Summary] = deque()
        self._running: dict[int, _Summary] = {}  # by slot

    def summarize(self, text: str | None = None, **fields: Unpack[SummaryFields]) -> Completion:
        return self.run(prompt=text, **fields)

    def run_requests(self, requests: Iterable[BatchItem]) -> Iterator[Completion | RequestError]:
        queue: deque[_Summary | RequestError] = deque()  # in the order of their results

        def step() -> Iterator[Completion | RequestError]:
            self._step()
            while queue:
                result = queue[0].result if isinstance(queue[0], _Summary) else queue[0]
                if result is None:
                    return
                queue.popleft()
                yield result

        def is_full() -> bool:
            in_progress = len(self._waiting) + len(self._running)
            return len(queue) > LOOKAHEAD or in_progress >= self.runner.slots

        try:
            for item in requests:
                if item is None:
                    yield from step()
                elif isinstance(item, RequestError):
                    queue.append(item)
                else:
                    queue.append(result_or_error(self._submit, item))
                while queue and is_full():
                    yield from step()
            while queue:
                yield from step()
        finally:
            for summary in queue:  # they give up their slots at the next step
                if isinstance(summary, _Summary):
                    summary.result = RequestError("it was cancelled")

    def _submit(self, request: TaskRequest) -> _Summary:
        started = time.perf_counter()
        lora = self.adapters.find(request.adapter)
        texts = request.text if request.prompt is None else (*request.text, request.prompt)
        ids = request.prompt_token_ids
        count = len(texts) + (ids is not None)
        self._require(count == 1 and all(map(str.strip, texts)), "one text (--input takes many)")
        if ids is None:
            text_input = self.input_builder.from_text(texts[0], request.truncate)
        else:
            text_input = self.input_builder.from_ids(ids, truncate=request.truncate)
        settings = self.settings(request)
        rules, describe = self.rules(bool(settings.ignore_eos)), None
        if settings.logprobs is not None:
            tokenizer = self.input_builder.tokenizer
            describe = partial(token_logprobs, tokenizer, num_top_logprobs=settings.logprobs)
        summary = _Summary(text_input, lora, BeamSearch(settings, rules, describe), rules, started)
        self._waiting.append(summary)
        return summary

    def settings(self, request: TaskRequest = EMPTY_REQUEST) -> Search:
        """The request's settings, over the recipe's, over the checkpoint's."""
        assert self.manifest.decoder
        checkpoint, do_sample = _checkpoint_settings(self._config), self._config.get("do_sample")
        settings = resolve_sampling(
            checkpoint, bool(do_sample), self.recipe_generation, request.sampling
        )
        beams, max_beams = settings.num_beams or 1, self.runner.max_beams
        if beams > max_beams:
            raise RequestError(
                f"num_beams {beams} is above this artifact's {max_beams}; compile it with --set "
                f"generation.num_beams={beams}"
            )
        if beams > 1 and settings.temperature:
            raise RequestError("beam search does not sample; pass --num-beams 1 as well")
        room = self.manifest.decoder.max_seq_len - 1
        max_new_tokens = min(room, settings.max_new_tokens or room)
        return msgspec.structs.replace(settings, max_new_tokens=max_new_tokens)

    def rules(self, ignore_eos: bool = False) -> GenerationRules:
        return self._rules.ignoring_eos() if ignore_eos else self._rules

    def _step(self) -> None:
        """Encodes one waiting text if there is a slot for it, and otherwise extends every beam."""
        with self._lock:
            self._free_finished_slots()
            stepped = self._running
            free_slots = [slot for slot in range(self.runner.slots) if slot not in stepped]
            try:
                if self._waiting and free_slots:
                    slot, summary = free_slots[0], self._waiting.popleft()
                    if summary.result:  # it was cancelled
                        return
                    stepped = {slot: summary}
                    self._running[slot] = summary
                    start = summary.rules.start_id
                    logits = self.runner.prefill(slot, summary.text_input, start, summary.lora)
                    self._advance(summary, logits)
                elif stepped:
                    beams = {
                        slot: [beam.tokens for beam in summary.search.running]
                        for slot, summary in stepped.items()
                    }
                    for slot, logits in self.runner.decode(beams).items():
                        self._advance(stepped[slot], logits)
            except BaseException as error:  # a step cut short leaves its beams in doubt
                cause = str(error) or "it was interrupted"
                for summary in stepped.values():
                    summary.result = summary.result or RequestError(cause)
                if not isinstance(error, RequestError):
                    raise
            self._free_finished_slots()

    def _free_finished_slots(self) -> None:
        self._running = {slot: each for slot, each in self._running.items() if not each.result}

    def _advance(self, summary: _Summary, logits: Floats) -> None:
        summary.search.advance(logits)
        now = time.perf_counter()
        summary.first_token_at = summary.first_token_at or now
        if summary.search.running:
            return
        best, tokenizer = summary.search.best, self.input_builder.tokenizer
        ids, decode_seconds = list(best.tokens[1:]), now - summary.first_token_at
        ended = ids[-1] in summary.rules.end_ids and not summary.search.was_cut(best)
        summary.result = Completion(
            text=tokenizer.decode(ids) if tokenizer else "",
            token_ids=ids,
            finish_reason="stop" if ended else "length",
            usage=Usage(len(summary.text_input.token_ids), 0, 0, len(ids)),
            timings=Timings(
                vision_ms=0.0,
                ttft_ms=round(1000 * (summary.first_token_at - summary.started), 3),
                decode_tokens_per_s=round((len(ids) - 1) / decode_seconds, 3)
                if decode_seconds
                else 0.0,
            ),
            logprobs=list(best.logprobs) or None,
        )


def _checkpoint_settings(config: dict[str, Any]) -> Search:
    """transformers' `min_length` and `max_length` count the start token."""
    settings = msgspec.structs.asdict(generation_config.sampling(config))
    settings |= {key: config.get(key) for key in SEARCH_KEYS}
    settings["early_stopping"] = config.get("early_stopping") is True
    for end in ("min", "max"):
        length = config.get(f"{end}_length", 0)
        if settings[f"{end}_new_tokens"] is None and length > 1:
            settings[f"{end}_new_tokens"] = length - 1
    return Search(**settings)


def _split(request: TaskRequest, has_files: bool) -> list[TaskRequest]:
    """Each file gets its own summary."""
    return [replace(request, text=(text,)) for text in request.text] if has_files else [request]


def _display(result: Completion, names: InputNames) -> Display:
    was_cut = result.finish_reason == "length"
    note = "The summary was cut off at the token limit" if was_cut else None
    return Display(result.text.strip(), note=note)


# Those that engine/beams.py honours. Any other is refused.
_SETTINGS = (
    *("max_new_tokens", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "seed"),
    *("ignore_eos", "logprobs", *SEARCH_KEYS),
)
TASK = Task(
    name="summarize",
    model_class=Summarizer,
    method="summarize",
    fields=("prompt", "text", "prompt_token_ids", *_SETTINGS),
    modules=[{"text", "decoder"}],
    auto_class="AutoModelForSeq2SeqLM",
    gives_logits=True,
    card=CardExample("summarization", "< article.txt"),
    columns=("text", "finish_reason", "prompt_tokens", "completion_tokens"),
    usage="< article.txt",
    stdin_field="prompt",
    stdin_advice="pass --file - in place of -p or --text",
    split=_split,
    display=_display,
)
