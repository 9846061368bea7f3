"""Groups of jobs share an engine, and get what they would have got alone."""

import pytest

from tests import tiny


@pytest.mark.parametrize("batch_size", [1, 3])
def test_an_image_does_not_wait_for_all_of_another_group_s(batch_size, load):
    model = load("gemma3", batch_size=batch_size)
    images = [tiny.image().rotate(10 * number) for number in range(7)]
    asked = [
        {"prompt": "Hi", "images": some, "max_new_tokens": 6, "ignore_eos": True}
        for some in (images[1:], images[:1])
    ]
    many, one = replies = [model.prepare(model.parse(fields)) for fields in asked]
    for group, reply in enumerate(replies, 1):
        reply.group, reply.use_caches = group, False
        model.submit(reply)
        model.step()
    while one.vision_progress < 1:
        model.step()
    assert many.vision_progress < 1
    for reply, fields in zip(replies, asked, strict=True):
        model.finish(reply)
        assert reply.token_ids == model.generate(**fields).token_ids
