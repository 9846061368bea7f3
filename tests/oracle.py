"""Compares a loaded artifact with transformers."""

import numpy as np
import torch

from rbln_cli.engine.job import ForwardJob
from rbln_cli.verify.processors import load_processor

TOLERANCE = 1e-4


def their_inputs(checkpoint, content, **image_options):
    """`content` is a user message's parts: texts and PIL images."""
    parts = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image", "image": part}
        for part in content
    ]
    messages = [{"role": "user", "content": parts}]
    processor = load_processor(checkpoint)
    if not processor.chat_template:
        return messages, dict(processor(*content, return_tensors="pt", **image_options))
    inputs = processor.apply_chat_template(
        messages,
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        processor_kwargs=image_options,
    )
    return messages, dict(inputs)


@torch.no_grad()
def their_logits(reference, ids, inputs=None):
    """`inputs` are a processor's, for the images in `ids`."""
    image_inputs = {
        name: value
        for name, value in (inputs or {}).items()
        if name.startswith(("pixel", "image", "interpolate"))
    }
    ids = torch.tensor([ids])
    if image_inputs and reference.config.model_type == "gemma3":
        image_inputs["token_type_ids"] = (ids == reference.config.image_token_id).long()
    if "mm_token_type_ids" in (inputs or {}):
        image_inputs["mm_token_type_ids"] = (ids == reference.config.image_token_id).long()
    if not image_inputs and reference.config.model_type == "blip-2":
        reference = reference.language_model
    return reference(input_ids=ids, **image_inputs).logits[0].numpy()


def our_logits(model, forced, **request):
    """At every position of a prompt, and then of `forced`, which is decoded token by token."""
    prompt = model.build_prompt(**request)
    positions = range(len(prompt.token_ids) + len(forced))
    probe = ForwardJob(
        prompt, model.adapters.find(request.get("adapter")), positions, ["logits"], forced
    )
    return prompt.token_ids + forced, model.run_forward(probe)["logits"]


def assert_matches(model, reference, inputs=None, forced=(11, 12, 13), **request):
    ids, ours = our_logits(model, list(forced), **request)
    theirs = their_logits(reference, ids, inputs)
    assert theirs.std() > 0.3, "these logits are too flat to show an error"
    np.testing.assert_allclose(ours, theirs, atol=TOLERANCE, rtol=0)
    return ours


def answer(completion):
    """All of a reply that must not depend on how it was computed. Floats are compared exactly."""
    return completion.text, completion.token_ids, completion.finish_reason, completion.logprobs
