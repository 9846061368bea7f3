import pytest
import torch

from rbln_cli import RequestError
from tests import oracle, tiny


def test_an_image_alone_gets_transformers_caption(load, reference, checkpoint):
    pixels = oracle.their_inputs(checkpoint("blip2"), [tiny.image(2)])[1]["pixel_values"]
    with torch.no_grad():
        theirs = reference("blip2").generate(pixels, max_new_tokens=8)[0, 7:].tolist()
    assert load("blip2").generate(images=[tiny.image(2)], max_new_tokens=8).token_ids == theirs


def test_each_turn_of_a_chat_is_about_the_latest_image(load):
    model, images = load("blip2"), [tiny.image(0), tiny.image(1)]
    chat = model.chat(max_new_tokens=5, logprobs=0)
    for image in images:
        chat.send("What?", [image])
    alone = model.generate("And?", images=images[1:], max_new_tokens=5, logprobs=0)
    assert chat.send("And?").logprobs == alone.logprobs
    with pytest.raises(RequestError, match="takes one image"):
        model.generate("Which?", images=images)
