"""Times a chat model.

Prompts are fresh random ids, so no cache can help, and replies ignore the end token. Sampling and
detokenizing are inside the timings.
"""

import statistics
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rbln_cli.artifact.memory import ELEMENT_BYTES
from rbln_cli.bench.base import NEW_TOKENS, PROMPT_TOKENS, Bench, Case, Sample, Sweep
from rbln_cli.engine.reply import Reply
from rbln_cli.errors import RblnError
from rbln_cli.prompt.images.loading import ImageInput
from rbln_cli.tasks.chat import Model
from rbln_cli.units import ceil_div


def plan_cases(model: Model, sweep: Sweep) -> list[Case]:
    """Defaults shrink to fit the context."""
    depths = sweep.get("depth") or [0]
    room = max(2, model.decoder.max_seq_len - max(depths))
    prompt_tokens = sweep.get("prompt_tokens")
    reply_room = room - max(prompt_tokens) if prompt_tokens else room // 4
    new_tokens = sweep.get("new_tokens") or [max(1, min(NEW_TOKENS, reply_room))]
    prompt_tokens = prompt_tokens or [max(1, min(PROMPT_TOKENS, room - max(new_tokens)))]
    cases = Case.combinations(sweep.get("batch_sizes") or [1], prompt_tokens, new_tokens, depths)
    for case in cases:
        _check_fits(model, case)
    return cases


class ChatBench(Bench[Model]):
    """With images, a prompt is the template's around them, filled up to `prompt_tokens`."""

    def _set_up(self, images: Sequence[ImageInput]) -> None:
        self._images = images
        self._prefix: list[int] = []
        self._is_screened = False
        if images:
            prompt = self.model.build_prompt("", images=images)
            self._prefix, self._image_tokens = prompt.token_ids, prompt.image_tokens
            if self.case.depth:
                raise RblnError(
                    "--depth keeps a context in the cache and --image must not; use one"
                )
        length = max(self.case.prompt_tokens, len(self._prefix))
        self.case = replace(self.case, prompt_tokens=length)
        _check_fits(self.model, self.case)
        self._contexts = [self._random_ids(self.case.depth) for _ in range(self.case.batch_size)]

    def _random_ids(self, count: int) -> list[int]:
        ids = self._random.integers(self.model.decoder.vocab_size, size=count)
        if vision := self.model.manifest.vision:
            ids[ids == vision.image_token_id] = 0
        return ids.tolist()

    def _submit(self, ids: list[int], new_tokens: int, **fields: Any) -> Reply:
        fields |= {"prompt_token_ids": ids, "max_new_tokens": new_tokens, "adapter": self._adapter}
        fields |= {"ignore_eos": True, "stop": (), "speculate": False}
        reply = self.model.prepare(self.model.parse(fields))
        reply.use_caches = self.case.depth > 0
        reply.is_interactive = False
        self._is_screened = bool(reply.top_k) and self.model.manifest.target == "cpu"
        self.model.submit(reply)
        return reply

    def sample(self, new_tokens: int | None = None) -> Sample:
        model, case = self.model, self.case
        new_tokens = new_tokens or case.new_tokens
        for context in filter(None, self._contexts):
            model.finish(self._submit(context, 1))
        # The first replies decode while later prompts are prefilled. They get spare tokens, so that
        # the batch stays full for as long as the last one is timed.
        chunks = ceil_div(case.prompt_tokens, model.decoder.prefill_chunk_size) + 1
        spare_per_prompt = 1 << 20 if self._images else 2 * chunks
        replies = []
        for row, context in enumerate(self._contexts):
            ids = context + self._prefix + self._random_ids(case.prompt_tokens - len(self._prefix))
            spare = (case.batch_size - 1 - row) * spare_per_prompt
            replies.append(self._submit(ids, new_tokens + spare, images=self._images))
        try:
            while not all(reply.token_ids or reply.finished for reply in replies):
                model.step()
            untimed = sum(len(reply.token_ids) for reply in replies)
            last = max(replies, key=lambda reply: reply.first_token_at)
            while len(last.token_ids) < new_tokens and not last.finished:
                model.step()
        finally:
            for reply in replies:
                model.abandon(reply)
        completions = [reply.completion() for reply in replies]
        vision_s = sum(reply.vision_seconds for reply in replies)
        prefill_s = last.first_token_at - replies[0].started - vision_s
        decode_s = max(reply.last_token_at for reply in replies) - last.first_token_at
        prefilled = sum(c.usage.prompt_tokens - c.usage.cached_tokens for c in completions)
        decoded = sum(len(reply.token_ids) for reply in replies) - untimed
        steps = len(last.token_ids) - 1
        return Sample(
            prefill_tokens_per_s=prefilled / prefill_s,
            decode_tokens_per_s=decoded / decode_s if decoded else None,
            ttft_ms=statistics.median(completion.timings.ttft_ms for completion in completions),
            tpot_ms=1000 * decode_s / steps if steps > 0 else None,
            vision_ms=1000 * vision_s / len(replies),
        )

    def step_bytes(self) -> int:
        """What one decode step must read: each matrix once, and each sequence's caches."""
        artifact, decoder, case = self.model.artifact, self.model.decoder, self.case
        module = artifact.manifest.modules["decoder"]
        tensors, ops = artifact.weights(module), artifact.graphs(module)["prefill"].ops
        matrices = sum(tensors[op.tensors["weight"]].nbytes for op in ops if op.kind == "linear")
        for op in ops:
            if op.kind == "linear" and "remainder" in op.tensors and not self._is_screened:
                matrices += tensors[op.tensors["remainder"]].nbytes
            if op.kind == "experts":  # as many as a batch is expected to choose, if at random
                gate_up, down = (tensors[op.tensors[name]] for name in ("gate_up", "down"))
                unchosen = (1 - int(op.attributes["top_k"]) / len(down)) ** case.batch_size
                matrices += int((gate_up.nbytes + down.nbytes) * (1 - unchosen))
        context = case.depth + case.prompt_tokens + case.new_tokens // 2
        sequence_bytes, element_bytes = 0, ELEMENT_BYTES[decoder.cache_format]
        for cache in (
            decoder.caches[int(op.attributes["cache"])] for op in ops if "cache" in op.attributes
        ):
            tokens = min(context, cache.window or context)
            number_bytes = 4 if cache.kind == "state" else 2 * tokens * element_bytes
            sequence_bytes += cache.heads * cache.head_dim * number_bytes
        return matrices + case.batch_size * sequence_bytes


def _check_fits(model: Model, case: Case) -> None:
    decoder = model.decoder
    case.check_batch_size(decoder.batch_size)
    if (length := case.depth + case.prompt_tokens + case.new_tokens) > decoder.max_seq_len:
        raise RblnError(
            f"depth {case.depth}, {case.prompt_tokens} prompt tokens and {case.new_tokens} new "
            f"ones make {length}, and max_seq_len is {decoder.max_seq_len}; ask for fewer"
        )
