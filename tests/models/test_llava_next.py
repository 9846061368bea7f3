import pytest

from tests import oracle, tiny

SIZES = [(950, 1256), (1256, 950), (24, 24), (1, 1), (500, 7), (3, 900), (49, 47), (100, 33)]


@pytest.mark.parametrize("size", SIZES)
def test_placeholders_equal_feature_rows_on_odd_sizes(size, load, reference, checkpoint):
    content = ["See ", tiny.image(0, *size), " and ", tiny.image(1)]
    messages, inputs = oracle.their_inputs(checkpoint("llava_next"), content)
    model = load("llava_next", max_seq_len=512)
    assert model.build_prompt(messages=messages).token_ids == inputs["input_ids"][0].tolist()
    oracle.assert_matches(model, reference("llava_next"), inputs, messages=messages)
