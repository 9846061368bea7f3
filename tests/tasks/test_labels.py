"""What is particular to rerank, classify on texts, and tag."""

import csv
import io
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rbln_cli
from rbln_cli import PromptTooLongError, RecipeError, RequestError
from rbln_cli.prompt.words import word_starts
from rbln_cli.tasks.tag import _entities, _Word
from rbln_cli.verify.check import verify
from tests import oracle_tasks, tiny
from tests.oracle import TOLERANCE
from tests.oracle_tasks import PASSAGES, QUERY, cross_encoder


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("family", ["bert_reranker", "xlmroberta_reranker"])
def test_a_pair_is_cut_as_sentence_transformers_cuts_it(family, side, own_checkpoint, load):
    folder = own_checkpoint(family)
    tiny.amend(folder / "tokenizer_config.json", model_max_length=20, truncation_side=side)
    builder, theirs = load(folder, max_seq_len=None).input_builder, cross_encoder(folder)
    words = st.lists(st.sampled_from(["the", "tide", "a", "wall", "x"]), min_size=1, max_size=25)

    @given(words.map(" ".join), words.map(" ".join))
    def check(query, document):
        ours = builder.from_pair(builder.query_ids(query, True), document, truncate=True)
        expected = theirs.preprocess([(query, document)])
        assert ours.token_ids == expected["input_ids"][0].tolist()
        types = expected.get("token_type_ids")
        assert ours.token_type_ids == (None if types is None else types[0].tolist())

    check()


def test_a_long_pair_is_refused_by_its_number(load):
    model = load("bert_reranker")
    with pytest.raises(PromptTooLongError, match=r"document 2: .*--truncate"):
        model.rerank(QUERY, ["a", "a " * 300])
    with pytest.raises(RequestError, match="a query and its documents"):
        model.rerank("", ["a"])
    long = ["a " * 300, "a " * 1_000_000]
    assert len(set(model.rerank(QUERY, long, truncate=True))) == 1


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"activation_fn": "Tanh", "max_length": 16},
        {"prompts": {"a": "the "}, "default_prompt_name": "a"},
    ],
)
def test_a_reranker_as_sentence_transformers_saves_it(options, own_checkpoint, recipe, notes):
    import torch

    folder = own_checkpoint("bert_reranker")
    tiny.amend(folder / "config.json", sbert_ce_default_activation_function=None)
    if options:
        activation = getattr(torch.nn, options.get("activation_fn", "Sigmoid"))()
        saved = cross_encoder(folder, **options | {"activation_fn": activation})
        saved.save(str(folder), create_model_card=False)
    path = recipe(folder, max_seq_len=None, kvcache_block_size=None)
    model = rbln_cli.load(rbln_cli.compile(path, progress=notes))
    theirs = cross_encoder(folder).predict([(QUERY, text) for text in [*PASSAGES, ""]])
    np.testing.assert_allclose(
        model.rerank(QUERY, [*PASSAGES, ""], truncate=True), theirs, atol=TOLERANCE
    )
    assert notes == [] and model.manifest.format_version == 2 and verify(model).ok


@pytest.mark.parametrize("problem_type", ["multi_label_classification", "regression"])
def test_scores_follow_the_problem_type(problem_type, own_checkpoint, load):
    folder = own_checkpoint("distilbert_classifier")
    tiny.amend(folder / "config.json", problem_type=problem_type)
    model = load(folder)
    theirs = oracle_tasks.text_classes(folder, PASSAGES)
    np.testing.assert_allclose(model.classify(PASSAGES), theirs["scores"], atol=TOLERANCE)
    assert model.labels == theirs["labels"] and verify(model).ok


def test_the_number_of_labels_chooses_the_task(load):
    assert load("bert_reranker", task="classify").classify("The tide.").shape == (1, 1)
    with pytest.raises(RecipeError, match="gives 3 scores"):
        load("distilbert_classifier", task="rerank")


@pytest.mark.parametrize(
    ("family", "change", "name"),
    [
        ("bert_reranker", {"activation": "sigmoid"}, "scores"),
        ("distilbert_classifier", {"activation": "sigmoid"}, "scores"),
        ("bert_tagger", {"labels": ["O", "B-LOC", "I-LOC", "B-PER", "I-PER"]}, "labels"),
    ],
)
def test_verify_finds_a_misread_head(family, change, name, own_artifact):
    path = own_artifact(family) / "manifest.json"
    tiny.amend(path, classes=json.loads(path.read_text())["classes"] | change)
    report = verify(rbln_cli.load(path.parent))
    assert [check.name for check in report.checks if not check.ok] == [name]


def test_verify_finds_another_head_of_one_score(own_checkpoint, load):
    model = load(folder := own_checkpoint("bert_reranker"))
    other = tiny.load_reference(folder)
    other.classifier.bias.data += 0.1
    other.save_pretrained(folder)
    assert [case.name.split()[0] for case in verify(model).cases if not case.ok] == ["logits"]


@pytest.mark.parametrize("family", ["bert_tagger", "roberta_tagger", "xlmroberta_tagger"])
def test_an_entity_s_offsets_hold_in_any_text(family, load):
    model, text = load(family), "  🙂 Ada <s>[SEP] met</s> née\n\nZoë, 東京都 [S"
    entities, special = model.tag(text), model.input_builder.tokenizer.special
    assert entities and all(
        text[e["start"] : e["end"]] == e["text"] == e["text"].strip() for e in entities
    )
    tokens = model.input_builder.from_text_to_tag(text, False).tokens
    assert {special.get(token.id) for token in tokens} <= {None, "[UNK]", "<unk>"}
    assert "Zo" in [text[t.start : t.start + 2].strip() for t in tokens]
    assert model.tag("") == model.tag(" ") == []


def test_words_end_at_punctuation_and_between_chinese_characters(load):
    text = "Zebra, qux東京 x"
    tokens = load("xlmroberta_tagger").input_builder.tokenizer.encode_spans(text)
    starts = [tokens[first].start for first in word_starts(text, tokens, is_word_piece=False)]
    words = [text[a:b].strip() for a, b in zip(starts, [*starts[1:], None], strict=True)]
    assert words == ["Zebra", ",", "qux", "東", "京", "x"]


def test_labels_of_every_scheme_are_grouped():
    labels = [
        ("B", "A"),
        ("I", "A"),
        ("B", "A"),
        ("E", "A"),
        ("I", "A"),
        ("S", "A"),
        (None, "O"),
        ("I", "B"),
    ]
    words = [_Word(*label, number, number + 1, 1.0) for number, label in enumerate(labels)]
    assert [entity["text"] for entity in _entities("abcdefgh", words)] == [
        "ab",
        "cd",
        "e",
        "f",
        "h",
    ]


@pytest.mark.parametrize(
    ("family", "line", "key"),
    [
        ("bert_reranker", {"prompt": QUERY, "text": PASSAGES}, "scores"),
        ("distilbert_classifier", {"text": PASSAGES}, "scores"),
        ("bert_tagger", {"text": PASSAGES[1]}, "entities"),
    ],
)
def test_a_table_a_batch_and_a_benchmark(family, line, key, artifact, load, rbln, here):
    path, expected = artifact(family), load(family).run(**line)[key]
    lines = f"{json.dumps(line)}\n{{}}\n".encode()
    done = rbln("run", path, "--input", "-", "--csv", input=lines, status=1)
    good, bad = csv.DictReader(io.StringIO(done.stdout))
    assert json.loads(good[key]) == np.asarray(expected).tolist() and "needs" in bad["error"]
    query = ["-p", QUERY] * ("prompt" in line)
    assert "Score" in rbln("run", path, *query, "--text", PASSAGES[1], "--text", "b").stdout
    bench = rbln("bench", path, "--repeats", 1, "--prompt-tokens", 9, "--json")
    assert json.loads(bench.stdout)["results"][0]["inputs_per_s"] > 0


def test_scores_as_an_array_and_a_text_from_a_pipe(artifact, load, rbln, here):
    rbln("run", artifact("bert_reranker"), "-p", "a", "--text", "b", "--text", "c", "-o", "s.npy")
    assert np.array_equal(
        np.load("s.npy")[:, 0], load("bert_reranker").rerank("a", np.array(["b", "c"]))
    )
    path, model = artifact("distilbert_classifier"), load("distilbert_classifier")
    scores = json.loads(rbln("run", path, "--json", input=b"the tide").stdout)["scores"]
    assert scores == model.classify("the tide").tolist()
    done = rbln("run", path, "--input", "-", "--csv", input=b'{"text": "the tide"}')
    (row,) = csv.DictReader(io.StringIO(done.stdout))
    assert row["best_label"] == model.labels[np.argmax(scores)]


def test_files_and_texts_are_scored_in_the_order_typed(artifact, load, rbln, here):
    (here / "b.txt").write_text("the tide")
    flags = ("run", artifact("bert_reranker"), "-p", "a", "--text", "b", "--file", "b.txt")
    expected = load("bert_reranker").rerank("a", ["b", "the tide", "c"]).tolist()
    assert len(set(expected)) == 3
    assert json.loads(rbln(*flags, "--text", "c", "--json").stdout)["scores"] == expected
    rows = rbln(*flags, "--text", "c").stdout.splitlines()
    assert f"{expected[1]:.4f}" in next(row for row in rows if "b.txt" in row)


def test_a_batch_says_which_texts_it_truncated(artifact, rbln, here):
    (here / "in").mkdir()
    (here / "in/long.txt").write_text("a " * 2000)
    (here / "in/short.txt").write_text("a")
    flags = ("run", artifact("bert_reranker"), "-p", "a", "--truncate")
    done = rbln(*flags, "--input", "in")
    assert [json.loads(line).get("truncated") for line in done.stdout.splitlines()] == [True, None]
    assert "'long.txt'" in done.stderr and "--truncate cut 1" in done.stderr
    assert "--truncate cut" in rbln(*flags, "--file", "in/long.txt").stderr


def test_tag_says_what_it_left_unread_and_what_it_read_as_text(artifact, notes):
    with rbln_cli.load(artifact("bert_tagger"), progress=notes) as model:
        assert "unread_characters" not in model.run(text="a [SEP] b", truncate=True)
        assert 3000 < model.run(text="a " * 2000, truncate=True)["unread_characters"] < 4000
    assert any("spells a control token" in note for note in notes)


def test_a_head_is_not_lent_to_another_task(recipe, notes):
    with pytest.raises(
        RecipeError, match=r"cannot do the task tag; .* classify or embed or rerank"
    ):
        rbln_cli.compile(recipe("bert_classifier", task="tag"))
    rbln_cli.compile(recipe("bert_classifier", task="embed"), progress=notes)
    assert any("its head is left out" in note for note in notes)


def test_a_task_overrides_a_class_that_was_declared_wrongly(own_checkpoint, load):
    config = (folder := own_checkpoint("bert_answering")) / "config.json"
    tiny.amend(config, architectures=["BertForMaskedLM"])
    assert load(folder, task="answer").answer("a", "b c") == load("bert_answering").answer(
        "a", "b c"
    )


def test_a_head_that_differs_from_its_table_brings_its_own_bias(own_checkpoint, load):
    tiny.amend((folder := own_checkpoint("bert_untied")) / "config.json", tie_word_embeddings=True)
    ours, theirs = (load(model).encode("a [MASK]") for model in (folder, "bert_untied"))
    assert np.array_equal(ours.outputs["logits"], theirs.outputs["logits"])
