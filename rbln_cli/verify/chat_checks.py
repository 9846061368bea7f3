"""Follows a chat from its messages to its reply, through the calls that a user makes."""

from typing import Any

import numpy as np
import torch

from rbln_cli.errors import PromptTooLongError
from rbln_cli.tasks.chat import Model
from rbln_cli.verify import chat_cases, inputs, rule_checks
from rbln_cli.verify.errors import ReferenceFailure
from rbln_cli.verify.generation import UNBIASED, HfGenerator
from rbln_cli.verify.measure import Check, compare, for_steps
from rbln_cli.verify.sides import Sides

REPLY_TOKENS = 12
OLD_DEFAULT_MAX_LENGTH = 20  # which transformers once wrote into every config


def checks(sides: Sides[Model]) -> list[Check]:
    model, has_tokenizer = sides.model, sides.model.prompts.tokenizer is not None
    generator = HfGenerator(sides.reference, has_tokenizer)
    if (generator.model.generation_config.num_beams or 1) > 1:
        sides.note("The checkpoint asks for beam search, and both sides are run without it")
    for key in UNBIASED:
        if getattr(model.sampling(), key):
            sides.note(f"transformers has no {key}, and both sides are run without it")
    if not has_tokenizer:
        sides.note("The prompt is not checked: there is no tokenizer")
    faults = {"prompt": lambda: _prompt_fault(sides)} if has_tokenizer else {}
    vocab_size = model.decoder.vocab_size
    faults |= {
        "reply": lambda: _reply_fault(sides, generator),
        "reply length": lambda: _length_fault(sides, generator),
        "generation rules": lambda: rule_checks.rules_fault(sides, generator),
        "sampling": lambda: rule_checks.sampling_fault(generator, model.sampling(), vocab_size),
    }
    return sides.checks(faults)


def _prompt_fault(sides: Sides[Model]) -> str | None:
    """One question, and then longer conversations where the template takes them."""
    model, reference = sides.model, sides.reference
    first = chat_cases.conversation(model, inputs.REQUEST)
    ours = model.build_prompt(inputs.REQUEST, adapter=sides.adapter).token_ids
    if fault := _ids_fault(sides, ours, reference.chat_inputs(first)["input_ids"][0].tolist()):
        return fault
    turns = [{"role": "assistant", "content": "Tides."}, {"role": "user", "content": inputs.UNTIDY}]
    instructed = [{"role": "system", "content": "Be brief."}, first[-1]]
    for messages in (first + turns, instructed) if reference.chat_template else ():
        try:
            theirs = reference.chat_inputs(messages)["input_ids"][0].tolist()
            given = reference.as_given(messages)
            ours = model.build_prompt(messages=given, adapter=sides.adapter).token_ids
        except (ReferenceFailure, PromptTooLongError):
            continue  # such as a template that has no place for a system prompt
        if fault := _ids_fault(sides, ours, theirs):
            return fault
    return None


def _ids_fault(sides: Sides[Model], ours: list[int], theirs: list[int]) -> str | None:
    return inputs.describe_difference(sides.reference.tokenizer, ours, theirs, "transformers")


def _length_fault(sides: Sides[Model], generator: HfGenerator) -> str | None:
    model, config = sides.model, generator.model.generation_config
    from_recipe = sides.reference.recipe.get("generation", {}).get("max_new_tokens")
    room = model.decoder.max_seq_len - 1  # after a prompt of one token
    theirs = from_recipe or config.max_new_tokens
    if not theirs and config.max_length == OLD_DEFAULT_MAX_LENGTH:
        sides.note("The checkpoint's max_length of 20 is an old default, and is not compared")
    elif not theirs and config.max_length:
        theirs = config.max_length - 1
    theirs = min(theirs or room, room)
    fields = {"prompt_token_ids": [5], "ignore_eos": False, "adapter": sides.adapter}
    reply = model.prepare(model.parse(fields))
    if (ours := reply.max_length - 1) == theirs or room < 1:
        return None
    return f"a reply may have {theirs} tokens in transformers, and {ours} in the artifact"


def _reply_fault(sides: Sides[Model], generator: HfGenerator) -> str | None:
    """Compares our greedy reply with transformers' at each step. Rounding may flip a near tie, so
    transformers is forced to our tokens, and each must be as near its best as rounding allows."""
    model = sides.model
    source = {"prompt": inputs.REQUEST} if generator.tokenizer else {"prompt_token_ids": [5, 6, 7]}
    request: dict[str, Any] = {"adapter": sides.adapter, **source, **UNBIASED}
    prompt = model.build_prompt(**request)
    start = len(prompt.token_ids)
    limit = min(REPLY_TOKENS, model.decoder.max_seq_len - start)
    if limit < 1:
        raise PromptTooLongError("max_seq_len leaves no room for one")
    reply = model.generate(**request, temperature=0, max_new_tokens=limit, ignore_eos=False)
    tokens, scores = reply.token_ids, list[Any]()

    def force_ours(ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        scores.append(logits[0].numpy().copy())
        if len(scores) > len(tokens):
            return logits
        forced = torch.full_like(logits, -torch.inf)
        forced[:, tokens[len(scores) - 1]] = 0
        return forced

    options = {"do_sample": False, "num_beams": 1, "max_new_tokens": limit, "output_logits": True}
    output = generator.generate(prompt.token_ids, logits_processor=[force_ours], **options)
    if len(scores) != len(tokens):
        return f"transformers' reply ends after {len(scores)} tokens, and ours after {len(tokens)}"
    theirs = torch.cat(output.logits).float().numpy()
    ours = chat_cases.logits(sides, prompt, range(start - 1, start + len(tokens) - 1), tokens[:-1])
    if fault := compare("", ours, theirs, for_steps(sides.limits)).fault:
        return fault
    penalty = model.sampling().repetition_penalty or 1
    slack = 2 * max(penalty, 1 / penalty) * np.abs(ours - theirs).max() + 1e-4
    for step, (token, row) in enumerate(zip(tokens, scores, strict=True)):
        if not row[token] >= row.max() - slack:
            return f"at step {step + 1}, transformers takes id {row.argmax()}, and ours has {token}"
    return None
