"""The task summarize: an encoder reads a text once, and a decoder searches for its summary."""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec

from rbln_cli.artifact.lora import Lora
from rbln_cli.engine import generation_config
from rbln_cli.engine.beams import BeamSearch
from rbln_cli.engine.job import Floats
from rbln_cli.engine.protocols import Seq2Seq
from rbln_cli.engine.reply import Completion, Timings, Usage, describe_token
from rbln_cli.engine.rules import Rules
from rbln_cli.errors import RequestError
from rbln_cli.prompt.record import TextInput
from rbln_cli.sampling import SAMPLING_KEYS, SEARCH_KEYS, Search, read_settings
from rbln_cli.tasks.base import request
from rbln_cli.tasks.base.encoder import EncoderModel, Fields, Item

_SETTINGS = tuple(key for key in SAMPLING_KEYS + SEARCH_KEYS if key not in ("stop", "speculate"))
LOOKAHEAD = 64  # results that may wait for an earlier, slower one


@dataclass(eq=False)
class _Summary:
    text_input: TextInput
    lora: Lora | None
    search: BeamSearch
    rules: Rules
    started: float
    first_token_at: float = 0.0
    result: Completion | RequestError | None = None


class Summarizer(EncoderModel[Seq2Seq]):
    USAGE = "< article.txt"
    METHOD = "summarize"
    FIELDS = ("prompt", "text", "prompt_token_ids", *_SETTINGS)

    def _open(self) -> None:
        super()._open()
        stored = generation_config.load(self.artifact, self.progress)
        self._config, self._rules = generation_config.honoured(stored), Rules.read(stored)
        self._waiting: deque[_Summary] = deque()
        self._running: dict[int, _Summary] = {}  # by slot

    def summarize(self, text: str | None = None, **fields: Any) -> Completion:
        """`fields` are those of a batch line, such as `num_beams` and `max_new_tokens`."""
        return self.run(prompt=text, **fields)

    def run_batch(
        self, requests: Iterable[Item], **defaults: Any
    ) -> Iterator[Completion | RequestError]:
        queue: deque[_Summary | RequestError] = deque()

        def work() -> Iterator[Completion | RequestError]:
            self._step()
            while queue and (result := getattr(queue[0], "result", queue[0])):
                queue.popleft()
                yield result  # type: ignore[misc]

        try:
            for item in requests:
                if item is not None:
                    queue.append(self._submit(item, defaults))
                yield from work() if item is None else ()
                while len(queue) > LOOKAHEAD or (
                    queue and len(self._waiting) + len(self._running) >= self.runner.slots
                ):
                    yield from work()
            while queue:
                yield from work()
        finally:
            for summary in queue:  # they give up their slots at the next step
                if isinstance(summary, _Summary):
                    summary.result = RequestError("it was cancelled")

    def _submit(self, item: Fields | RequestError, defaults: Fields) -> "_Summary | RequestError":
        if isinstance(item, RequestError):
            return item
        started = time.perf_counter()
        try:
            fields = self._checked(item, defaults)
            texts = [*fields.get("text", ()), *([fields["prompt"]] if "prompt" in fields else ())]
            given = len(texts) + ("prompt_token_ids" in fields)
            self._require(
                given == 1 and all(map(str.strip, texts)), "one text (--input takes many)"
            )
            text_input = (
                self.input_builder.from_text(texts[0], fields["truncate"])
                if texts
                else self.input_builder.from_ids(
                    fields["prompt_token_ids"],
                    fields.get("token_type_ids"),
                    fields.get("position_ids"),
                    fields["truncate"],
                )
            )
            settings = self.settings(fields)
        except RequestError as error:
            return error.with_traceback(None)
        rules, num_top_logprobs = self.rules(bool(settings.ignore_eos)), settings.logprobs
        describe = (
            None
            if num_top_logprobs is None
            else partial(
                describe_token, self.input_builder.tokenizer, num_top_logprobs=num_top_logprobs
            )
        )
        summary = _Summary(
            text_input, fields["adapter"], BeamSearch(settings, rules, describe), rules, started
        )
        self._waiting.append(summary)
        return summary

    def settings(self, fields: Fields) -> Search:
        """The request's, the recipe's, then the checkpoint's, whose lengths count the start."""
        config, decoder = self._config, self.manifest.decoder
        assert decoder
        sampling = request.resolve_sampling(
            generation_config.sampling(config),
            bool(config.get("do_sample")),
            self.defaults,
            fields,
        )
        lengths = {
            f"{end}_new_tokens": max(1, length - 1)
            for end in ("min", "max")
            if isinstance(length := config.get(f"{end}_length"), int) and length > 1
        }
        own = [
            {key: layer.get(key) for key in SEARCH_KEYS}
            for layer in (config, self.defaults, fields)
        ]
        own[0]["early_stopping"] = config.get("early_stopping") is True
        layers = [lengths, msgspec.structs.asdict(sampling), *own]
        found = read_settings(
            {k: v for layer in layers for k, v in layer.items() if v is not None}, Search
        )
        beams, most = found.num_beams or 1, self.runner.max_beams
        if beams > most:
            raise RequestError(
                f"num_beams {beams} is above this artifact's {most}; compile it with --set "
                f"generation.num_beams={beams}"
            )
        if beams > 1 and found.temperature:
            raise RequestError("a search among beams does not sample; pass --num-beams 1 as well")
        room = decoder.max_seq_len - 1
        return msgspec.structs.replace(
            found, max_new_tokens=min(room, found.max_new_tokens or room)
        )

    def rules(self, endless: bool = False) -> Rules:
        return self._rules.endless() if endless else self._rules

    def _step(self) -> None:
        """Reads one waiting text if there is a slot for it, and otherwise extends every beam."""
        with self._lock:
            running = self._running = {s: own for s, own in self._running.items() if not own.result}
            free = [slot for slot in range(self.runner.slots) if slot not in running]
            try:
                if self._waiting and free:
                    summary = self._waiting.popleft()
                    if summary.result:
                        return
                    self._running, running = running | {free[0]: summary}, {free[0]: summary}
                    start = summary.rules.start_id
                    found = {
                        free[0]: self.runner.begin(free[0], summary.text_input, start, summary.lora)
                    }
                else:
                    beams = {
                        s: [b.tokens for b in own.search.running] for s, own in running.items()
                    }
                    found = self.runner.advance(beams) if beams else {}
                for slot, logits in found.items():
                    self._advance(running[slot], logits)
            except BaseException as error:  # a step cut short leaves its beams in doubt
                for summary in running.values():
                    summary.result = summary.result or RequestError(
                        str(error) or "it was interrupted"
                    )
                if not isinstance(error, RequestError):
                    raise
            self._running = {slot: own for slot, own in self._running.items() if not own.result}

    def _advance(self, summary: _Summary, logits: Floats) -> None:
        summary.search.advance(logits)
        now = time.perf_counter()
        summary.first_token_at = summary.first_token_at or now
        if summary.search.running:
            return
        best, tokenizer = summary.search.best, self.input_builder.tokenizer
        ids, writing = list(best.tokens[1:]), now - summary.first_token_at
        ended = ids[-1] in summary.rules.end_ids and not summary.search.was_cut(best)
        summary.result = Completion(
            text=tokenizer.decode(ids) if tokenizer else "",
            token_ids=ids,
            finish_reason="stop" if ended else "length",
            usage=Usage(len(summary.text_input.token_ids), 0, 0, len(ids)),
            timings=Timings(
                vision_ms=0.0,
                ttft_ms=round(1000 * (summary.first_token_at - summary.started), 3),
                decode_tokens_per_s=round((len(ids) - 1) / writing, 3) if writing else 0.0,
            ),
            logprobs=list(best.logprobs) or None,
        )
