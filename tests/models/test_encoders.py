"""BERT's successors, with each of their heads."""

import numpy as np
import pytest
import torch

import rbln_cli
from rbln_cli import RecipeError
from rbln_cli.tasks.base.task import as_json
from rbln_cli.verify.check import verify
from tests import oracle_tasks, tiny
from tests.oracle import TOLERANCE

BODIES = [f"{name}_embed" for name in ("roberta", "distilbert", "mpnet", "modernbert")]
BODIES.append("embedding_gemma")


@pytest.mark.parametrize("family", [name for name in tiny.ENCODERS if name not in tiny.OTHERS])
def test_a_head_gives_its_library_s_answer(family, load, checkpoint, here, monkeypatch):
    # The pipeline finds these tokenizers' words by spaces alone, and takes a lone mark of a word's
    # start for a word. So this text has neither punctuation nor such a mark.
    if family.endswith(("tagger", "answering")):
        monkeypatch.setattr(oracle_tasks, "TEXTS", ["Where?", "Fishing boats still shelter in"])
    model = load(family, output_hidden_states=True)
    flags, theirs = oracle_tasks.example(model.manifest, checkpoint(family))
    fields = {}
    for flag, value in zip(flags[::2], flags[1::2], strict=True):
        key = {"-p": "prompt"}.get(flag, flag.removeprefix("--"))
        fields[key] = [*fields.get(key, ()), value] if key == "text" else value
    oracle_tasks.assert_record(as_json(model.run(**fields)), theirs)
    report = verify(model)
    assert report.ok and 0 < report.max_abs_diff < TOLERANCE, report


@pytest.mark.parametrize("family", BODIES)
@torch.no_grad()
def test_packed_texts_of_any_length_match(family, load, reference):
    """They pass a window, an attention span and the reach of MPNet's bias."""
    model = load(family, max_seq_len=400, batch_size=2, prefill_chunk_size=800)
    texts = [tiny.token_ids(length, length) for length in (1, 4, 5, 6, 10, 17, 300, 129)]
    inputs = [model.input_builder.from_ids(ids) for ids in texts]
    for ids, outputs in zip(texts, model.encode_texts(inputs, None), strict=True):
        theirs = reference(family)(torch.tensor([ids])).last_hidden_state[0]
        np.testing.assert_allclose(outputs["last_hidden_state"], theirs, atol=TOLERANCE, rtol=0)
        alone = model.encode(token_ids=ids)["last_hidden_state"]
        np.testing.assert_array_equal(outputs["last_hidden_state"], alone)


@pytest.mark.parametrize("family", BODIES)
@torch.no_grad()
def test_int8_stays_close(family, load, reference):
    ids = tiny.token_ids(300)
    model = load(family, max_seq_len=400, quantization={"weights": "int8"})
    theirs = reference(family)(torch.tensor([ids])).last_hidden_state[0].numpy()
    ours = model.encode(token_ids=ids)["last_hidden_state"]
    assert 1e-5 < (ours - theirs).std() / theirs.std() < 0.05


@pytest.mark.parametrize("family", ["roberta_embed", "mpnet_embed"])
@torch.no_grad()
def test_positions_count_from_the_padding_token(family, load, reference):
    model = load(family, max_seq_len=None)
    assert model.manifest.text.max_seq_len == 510 and model.manifest.format_version == 2
    given = [
        {"input_ids": [0, 20, 1, 1, 30, 2]},
        {"input_ids": tiny.token_ids(510)},
        {"input_ids": [0, 20, 2], "position_ids": [0, 511, 7]},
    ]
    for inputs in given:
        ours = model.encode(token_ids=inputs["input_ids"], position_ids=inputs.get("position_ids"))
        # Without a mask, transformers takes a jump in the positions for the start of another text.
        inputs["attention_mask"] = [1] * len(inputs["input_ids"])
        theirs = reference(family)(**{key: torch.tensor([row]) for key, row in inputs.items()})
        np.testing.assert_allclose(ours["last_hidden_state"], theirs[0][0], atol=TOLERANCE, rtol=0)


def test_an_old_embedder_that_declares_a_masked_head_embeds(own_checkpoint, recipe):
    from sentence_transformers import SentenceTransformer

    folder = own_checkpoint("mpnet_embed")
    theirs = SentenceTransformer(str(folder))
    theirs.save(str(folder), create_model_card=False)
    tiny.amend(folder / "config.json", architectures=["MPNetForMaskedLM"])
    ours = rbln_cli.load(recipe(folder)).embed("The tide.")
    np.testing.assert_allclose(ours, theirs.encode(["The tide."]), atol=TOLERANCE)


@pytest.mark.parametrize(
    ("family", "targets"),
    [("modernbert_embed", "all-linear"), ("distilbert_embed", ["q_lin", "lin2"])],
)
def test_an_adapter_matches_peft(family, targets, checkpoint, load, tmp_path):
    adapter = tiny.save_adapter(checkpoint(family), tmp_path, target_modules=targets)
    model = load(family)
    assert verify(model, adapter=str(adapter)).ok
    assert np.abs(model.embed("The tide.", adapter=adapter) - model.embed("The tide.")).max() > 0.01


@pytest.mark.parametrize("family", ["mpnet_embed", "modernbert_embed"])
def test_attention_weights_that_would_be_wrong_are_refused(family, load):
    with pytest.raises(RecipeError, match="output_attentions is for"):
        load(family, output_attentions=True)


def test_an_answer_s_words_end_at_punctuation_where_there_are_no_spaces(load):
    context = ",".join(["tide", "wall", "boats"] * 12)
    answer = load("xlmroberta_answering").answer("Which?", context)["answer"]
    assert answer and len(answer) < len(context) / 2
