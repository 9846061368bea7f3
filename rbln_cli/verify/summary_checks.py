"""Holds `summarize` against transformers' `generate`. Rounding can turn a beam search, so both
search over the artifact's logits, and must then find the same summary."""

import functools
from typing import Any
from unittest import mock

import numpy as np
import torch
from transformers.modeling_outputs import Seq2SeqLMOutput

from rbln_cli.prompt.record import TextInput
from rbln_cli.tasks.summarize import Summarizer
from rbln_cli.verify import inputs, rule_checks
from rbln_cli.verify.generation import Generator
from rbln_cli.verify.measure import Check
from rbln_cli.verify.sides import Sides

NEW_TOKENS = 40  # where neither the checkpoint nor the recipe has a limit


def checks(sides: Sides[Summarizer]) -> list[Check]:
    model, decoder = sides.model, sides.model.manifest.decoder
    assert decoder
    generator = Generator(sides.reference, model.input_builder.tokenizer is not None)
    return sides.checks(
        {
            "summary": lambda: _summary_fault(sides, generator),
            "sampling": lambda: rule_checks.sampling_fault(
                generator, model.settings(), decoder.vocab_size
            ),
        }
    )


def _summary_fault(sides: Sides[Summarizer], generator: Generator) -> str | None:
    model, config = sides.model, generator.model.generation_config
    text, decoder = model.manifest.text, model.manifest.decoder
    assert text and decoder
    request: dict[str, Any] = {"truncate": True, "temperature": 0, "ignore_eos": False}
    if generator.tokenizer:
        # Short enough to be read whole: the cases compare how a long text is cut.
        words = request["text"] = inputs.TEXT[: max(1, text.max_seq_len // 2)]
        ids = sides.reference.text_inputs(words, None, text.max_seq_len)["input_ids"][0]
    else:
        ids = request["prompt_token_ids"] = torch.arange(5, 5 + min(text.max_seq_len, 20))
    asked = sides.reference.recipe.get("generation", {}).get("max_new_tokens")
    own = asked or config.max_new_tokens or (config.max_length and config.max_length - 1)
    room = decoder.max_seq_len - 1
    limit: dict[str, Any] = {}
    if not own or own > room:
        limit["max_new_tokens"] = min(own or NEW_TOKENS, room)
    ours = model.summarize(**request, **limit, adapter=sides.adapter).token_ids

    forward = _on_our_logits(sides, TextInput(ids.tolist()), generator.model.forward)
    with mock.patch.object(generator.model, "forward", forward):
        found = generator.generate(ids.tolist(), do_sample=False, use_cache=False, **limit)
    theirs = found.sequences[0, 1:].tolist()
    return inputs.describe_difference(generator.tokenizer, ours, theirs, "transformers")


def _on_our_logits(sides: Sides[Summarizer], text_input: TextInput, original: Any) -> Any:
    runner = sides.model.runner

    @functools.wraps(original)  # `generate` reads its signature
    def forward(*, decoder_input_ids: torch.Tensor, **_: Any) -> Seq2SeqLMOutput:
        beams = [tuple(beam) for beam in decoder_input_ids.tolist()]
        distinct = list(dict.fromkeys(beams))
        if len(beams[0]) == 1:
            rows = runner.begin(0, text_input, beams[0][0], sides.lora)
        else:
            rows = runner.advance({0: distinct})[0]
        logits: Any = torch.tensor(np.stack([rows[distinct.index(beam)] for beam in beams]))
        return Seq2SeqLMOutput(logits=logits[:, None])

    return forward
