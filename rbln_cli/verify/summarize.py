"""The cases and checks of the task summarize. Rounding can change a beam search's path, so both
sides search over the artifact's logits, and must then find the same summary."""

import functools
from typing import Any
from unittest import mock

import numpy as np
import torch
from transformers.modeling_outputs import Seq2SeqLMOutput

from rbln_cli.prompt.inputs import TextInput
from rbln_cli.tasks.summarize import Summarizer
from rbln_cli.verify import inputs, rule_checks
from rbln_cli.verify.encoder_cases import EncoderCases
from rbln_cli.verify.generation import HfGenerator
from rbln_cli.verify.measure import Case, Check, compare, for_windows
from rbln_cli.verify.reference import Inputs
from rbln_cli.verify.sides import Sides

FORCED_TOKENS = 40  # that a case feeds the decoder
NEW_TOKENS = 40  # of a summary, where neither the checkpoint nor the recipe has a limit


class SummaryCases(EncoderCases):
    text_label = "summary of"

    def compare_text(self, ours: TextInput, theirs: Inputs, others: list[TextInput]) -> Case:
        """The decoder is fed the start of the text itself, token by token."""
        runner, config = self.model.runner, self.reference.model.generation_config
        count = min(FORCED_TOKENS, self.model.manifest.decoder.max_seq_len - 1)
        starts = (config.decoder_start_token_id, config.bos_token_id, 0)
        forced = (next(id for id in starts if id is not None), *ours.token_ids[:count])
        rows = [runner.prefill(0, ours, forced[0], self.sides.lora).copy()]
        rows += [runner.decode({0: [forced[:end]]})[0].copy() for end in range(2, len(forced) + 1)]
        expected = self.reference.outputs(theirs | {"decoder_input_ids": torch.tensor([forced])})
        fault = inputs.ids_fault(ours.token_ids, theirs["input_ids"][0].tolist())
        limits = for_windows(self.sides.limits)
        return compare("", np.concatenate(rows), expected["logits"], limits, fault)


def checks(sides: Sides[Summarizer]) -> list[Check]:
    model, decoder = sides.model, sides.model.manifest.decoder
    assert decoder
    generator = HfGenerator(sides.reference, model.input_builder.tokenizer is not None)

    def sampling_fault() -> str | None:
        return rule_checks.sampling_fault(generator, model.settings(), decoder.vocab_size)

    summary_fault = functools.partial(_summary_fault, sides, generator)
    return sides.checks({"summary": summary_fault, "sampling": sampling_fault})


def _summary_fault(sides: Sides[Summarizer], generator: HfGenerator) -> str | None:
    model, config = sides.model, generator.model.generation_config
    text, decoder = model.manifest.text, model.manifest.decoder
    assert text and decoder
    request: dict[str, Any] = {"truncate": True, "temperature": 0, "ignore_eos": False}
    if generator.tokenizer:
        # Short enough to need no truncation, which the cases compare.
        words = request["text"] = inputs.TEXT[: max(1, text.max_seq_len // 2)]
        ids = sides.reference.text_inputs(words, None, text.max_seq_len)["input_ids"][0]
    else:
        ids = request["prompt_token_ids"] = torch.arange(5, 5 + min(text.max_seq_len, 20))
    from_recipe = sides.reference.recipe.get("generation", {}).get("max_new_tokens")
    default = from_recipe or config.max_new_tokens or (config.max_length or 1) - 1
    room = decoder.max_seq_len - 1
    limit: dict[str, Any] = {}
    if not default or default > room:
        limit["max_new_tokens"] = min(default or NEW_TOKENS, room)
    ours = model.summarize(**request, **limit, adapter=sides.adapter).token_ids

    forward = _on_our_logits(sides, TextInput(ids.tolist()), generator.model.forward)
    with mock.patch.object(generator.model, "forward", forward):
        generated = generator.generate(ids.tolist(), do_sample=False, use_cache=False, **limit)
    theirs = generated.sequences[0, 1:].tolist()
    return inputs.describe_difference(generator.tokenizer, ours, theirs, "transformers")


def _on_our_logits(sides: Sides[Summarizer], text_input: TextInput, original: Any) -> Any:
    runner = sides.model.runner

    @functools.wraps(original)  # `generate` reads its signature
    def forward(*, decoder_input_ids: torch.Tensor, **_: Any) -> Seq2SeqLMOutput:
        beams = [tuple(beam) for beam in decoder_input_ids.tolist()]
        distinct = list(dict.fromkeys(beams))
        if len(beams[0]) == 1:
            rows = runner.prefill(0, text_input, beams[0][0], sides.lora)
        else:
            rows = runner.decode({0: distinct})[0]
        logits: Any = torch.tensor(np.stack([rows[distinct.index(beam)] for beam in beams]))
        return Seq2SeqLMOutput(logits=logits[:, None])

    return forward
