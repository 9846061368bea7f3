import pytest
import torch

from rbln_cli import RequestError
from tests import oracle, tiny


def test_a_picture_alone_gets_transformers_caption(load, reference, checkpoint):
    pixels = oracle.their_inputs(checkpoint("blip2"), [tiny.picture(2)])[1]["pixel_values"]
    with torch.no_grad():
        theirs = reference("blip2").generate(pixels, max_new_tokens=8)[0, 7:].tolist()
    assert load("blip2").generate(images=[tiny.picture(2)], max_new_tokens=8).token_ids == theirs


def test_each_turn_of_a_chat_is_about_the_latest_picture(load):
    model, pictures = load("blip2"), [tiny.picture(0), tiny.picture(1)]
    chat = model.chat(max_new_tokens=5, logprobs=0)
    for picture in pictures:
        chat.send("What?", [picture])
    alone = model.generate("And?", images=pictures[1:], max_new_tokens=5, logprobs=0)
    assert chat.send("And?").logprobs == alone.logprobs
    with pytest.raises(RequestError, match="takes one picture"):
        model.generate("Which?", images=pictures)
