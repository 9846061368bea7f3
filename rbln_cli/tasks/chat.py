"""The task chat: a decoder replies to text and images."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Unpack

from rbln_cli.engine.completion import Completion
from rbln_cli.engine.job import Floats, ForwardJob
from rbln_cli.engine.reply import Reply
from rbln_cli.errors import RequestError
from rbln_cli.prompt.inputs import Prompt
from rbln_cli.tasks.base.conversation import Chat
from rbln_cli.tasks.base.generator import TextGenerator
from rbln_cli.tasks.base.model import BatchItem, result_or_error
from rbln_cli.tasks.base.request import Inputs, Request, Settings
from rbln_cli.tasks.base.streams import AsyncStream, Stream
from rbln_cli.tasks.base.task import CardExample, Task


@dataclass(frozen=True)
class Forward:
    logits: Floats  # [positions, vocab_size]
    # Each [positions, hidden_size]. The last is after the final norm. It stands alone unless the
    # recipe has `output_hidden_states`; then the list is transformers', from the embeddings on.
    hidden_states: list[Floats]


class Model(TextGenerator):
    """Threads may share one. Their requests are then batched, and each gets its own answer."""

    def generate(self, prompt: str | None = None, **inputs: Unpack[Inputs]) -> Completion:
        return self.stream(prompt, **inputs).result()

    def stream(self, prompt: str | None = None, **inputs: Unpack[Inputs]) -> Stream:
        """A bad request is refused here. The work is done as the stream is read."""
        reply = self._prepare_fields({"prompt": prompt, **inputs})
        return Stream(self.pieces(reply), reply.completion)

    async def agenerate(self, prompt: str | None = None, **inputs: Unpack[Inputs]) -> Completion:
        return await self.astream(prompt, **inputs).result()

    def astream(self, prompt: str | None = None, **inputs: Unpack[Inputs]) -> AsyncStream:
        """A bad request is refused at the first read, since even parsing it may take long."""
        import asyncio

        prepare = partial(asyncio.to_thread, self._prepare_fields, {"prompt": prompt, **inputs})
        return AsyncStream(prepare, self.async_pieces)

    def _prepare_fields(self, fields: Mapping[str, Any]) -> Reply:
        started = time.perf_counter()  # parsing decodes the images in messages
        return self.prepare_choices(self.parse(fields), 1, started)[0]

    def generate_batch(
        self, requests: Iterable[Request | str | RequestError | None], **defaults: Unpack[Inputs]
    ) -> Iterator[Completion | RequestError]:
        """Runs requests side by side, and yields their results in order. A request that fails
        yields its error, and the rest go on.

        It reads only a little ahead. A source with nothing ready may yield None, to let the
        requests in progress advance.
        """

        def parse(item: Request | str | RequestError | None) -> BatchItem:
            if item is None or isinstance(item, RequestError):
                return item
            fields = {"prompt": item} if isinstance(item, str) else item
            if not isinstance(fields, Mapping):
                return RequestError("a request is a prompt, or a dict of its fields")
            return result_or_error(self.parse, {**defaults, **fields})

        yield from self.run_requests(map(parse, requests))

    run_batch = generate_batch

    def chat(self, **settings: Unpack[Settings]) -> Chat:
        return Chat(self, **settings)

    def forward(
        self,
        prompt: str | None = None,
        *,
        positions: Sequence[int] | None = None,
        **inputs: Unpack[Inputs],
    ) -> Forward:
        """The logits and hidden states at each position of a prompt, or at those listed."""
        request = self.parse({"prompt": prompt, **inputs})
        lora = self.adapters.find(request.adapter)
        built = self.prompt_for(request, lora)
        length = len(built.token_ids)
        asked = range(length) if positions is None else positions
        if not len(asked) or not all(-length <= position < length for position in asked):
            raise RequestError(f"positions must lie within the prompt's {length} tokens")
        rows = {p: row for row, p in enumerate(dict.fromkeys(p % length for p in asked))}
        names = ("logits", "hidden_states", "last_hidden_state")
        outputs = self.run_forward(ForwardJob(built, lora, list(rows), names))
        if len(rows) < len(asked):  # a position was asked for twice
            order = [rows[position % length] for position in asked]
            outputs = {name: values[order] for name, values in outputs.items()}
        return Forward(outputs.pop("logits"), list(outputs.values()))

    def build_prompt(self, prompt: str | None = None, **inputs: Unpack[Inputs]) -> Prompt:
        """The text and token ids that the model would be given."""
        request = self.parse({"prompt": prompt, **inputs})
        return self.prompt_for(request, self.adapters.find(request.adapter))


TASK = Task(
    name="chat",
    model_class=Model,
    method="generate",
    fields=tuple(Request.__annotations__),
    modules=[{"decoder"}, {"decoder", "vision"}],
    auto_class="AutoModelForCausalLM",
    gives_logits=True,
    card=CardExample("text-generation", '-p "Why is the sky blue?"'),
    vision_card=CardExample("image-text-to-text", '--image cat.jpg -p "What is this?"'),
    columns=(
        *("text", "finish_reason", "prompt_tokens", "completion_tokens"),
        *("reasoning_content", "tool_calls"),
    ),
    usage='-p "What is this?" [--image cat.jpg]',
    stdin_field="prompt",
)
