"""What transformers answers for each task other than chat, with its own processors."""

import numpy as np
import torch
import transformers as tf
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from rbln_cli.models import ENCODERS
from tests import tiny
from tests.oracle import TOLERANCE

TEXTS = ["The tide was high.", "Fishing boats still shelter behind the wall, in 2 rows!"]
QUERY, PASSAGES = "Was the tide high?", [*TEXTS, "No.", "Bread needs flour and salt. " * 5]
IMAGES = [tiny.image(0), tiny.image(1, 31, 53)]


def example(manifest, source):
    """Flags for `rbln run`, whose images it saves in this directory, and the expected record."""
    for number, image in enumerate(IMAGES):
        image.save(f"{number}.png")
    texts = ["--text", TEXTS[0], "--text", TEXTS[1]] if manifest.text else []
    images = ["--image", "0.png", "--image", "1.png"] if manifest.vision else []
    model = tiny.load_reference(source)
    with torch.no_grad():
        match manifest.task:
            case "embed":
                is_causal = model.config.model_type not in (*ENCODERS, "bart", "gemma3_text")
                pooling = "last" if is_causal and not images else "mean"
                items = TEXTS if texts else IMAGES
                vectors = [embedding(model, source, item, pooling) for item in items]
                return texts + images, {"embeddings": vectors}
            case "rerank":
                scores = cross_encoder(source).predict([(QUERY, text) for text in PASSAGES])
                texts = [flag for text in PASSAGES for flag in ("--text", text)]
                return ["-p", QUERY, *texts], {"scores": scores}
            case "tag":
                return texts[2:], {"entities": entities(source, TEXTS[1])}
            case "classify" if not images:
                return texts, text_classes(source, TEXTS)
            case "classify":
                return texts + images, {"scores": classes(model, source, IMAGES, TEXTS)}
            case "retrieve":
                return texts + images, {"scores": retrieval(model, source, TEXTS, IMAGES)}
            case "fill-mask":
                text = "The {0} was {0} at noon.".format(
                    tf.AutoTokenizer.from_pretrained(source).mask_token
                )
                return ["--text", text], {"predictions": predictions(model, source, text)}
            case "answer":
                return ["-p", TEXTS[0], "--context", TEXTS[1]], answer(model, source, *TEXTS)
            case "summarize":
                return ["-p", TEXTS[1]], summary(model, source, TEXTS[1])
            case "depth":
                record = {"output": "d.npy", "width": 37, "height": 29}
                return [*images[:2], "-o", "d.npy"], record | {
                    "file": depth(model, source, IMAGES[0])
                }


def assert_record(ours, theirs, tolerance=TOLERANCE):
    for key, expected in theirs.items():
        found = np.load(ours["output"]) if key == "file" else ours[key]
        if key in ("predictions", "entities"):
            assert expected
            for our_item, their_item in zip(found, expected, strict=True):
                assert_record(our_item, their_item, tolerance)
        elif np.asarray(expected).dtype.kind == "f":
            assert np.size(expected) == 1 or np.std(expected) > 0.03, "too flat to show an error"
            np.testing.assert_allclose(found, expected, atol=tolerance, rtol=0)
        else:
            assert found == expected


def tokens(source, *texts):
    return tf.AutoTokenizer.from_pretrained(source)(*texts, return_tensors="pt")


def image_processor(source, **options):
    return AutoImageProcessor.from_pretrained(source, backend="pil", **options)


def embedding(model, source, given, pooling="mean"):
    text = isinstance(given, str)
    found = model(
        **tokens(source, given) if text else image_processor(source)(given, return_tensors="pt")
    )
    for name in ("text_embeds", "image_embeds", "pooler_output"):
        if found.get(name) is not None and model.config.model_type not in ENCODERS:
            return found[name][0].numpy()
    rows = found.last_hidden_state[0]
    return (rows[-1] if pooling == "last" else rows.mean(0)).numpy()


def classes(model, source, images, labels):
    pixels = image_processor(source)(images, return_tensors="pt")
    logits = [model(**tokens(source, label), **pixels).logits_per_image for label in labels]
    return torch.cat(logits, 1).softmax(1).numpy()


def cross_encoder(source, **options):
    from sentence_transformers import CrossEncoder

    return CrossEncoder(str(source), device="cpu", **options)


def text_classes(source, texts):
    pipeline = tf.pipeline("text-classification", str(source), top_k=None, device="cpu")
    labels = [label for _, label in sorted(pipeline.model.config.id2label.items())]
    by_label = [{entry["label"]: entry["score"] for entry in row} for row in pipeline(texts)]
    return {"labels": labels, "scores": [[row[label] for label in labels] for row in by_label]}


def entities(source, text):
    pipeline = tf.pipeline("ner", str(source), aggregation_strategy="first", device="cpu")
    return [
        {
            "label": found["entity_group"],
            "text": text[found["start"] : found["end"]].strip(),
            "end": found["end"],
            "score": found["score"],
        }
        for found in pipeline(text)
    ]


def retrieval(model, source, queries, pages):
    processor = tf.AutoProcessor.from_pretrained(source, backend="pil")

    def vectors(**given):
        return model(**{k: v for k, v in processor(**given).items() if k != "labels"}).embeddings[0]

    found = [vectors(text=[query]) for query in queries], [vectors(images=[page]) for page in pages]
    return processor.score_retrieval(*found).numpy()


def predictions(model, source, text):
    tokenizer, given = tf.AutoTokenizer.from_pretrained(source), tokens(source, text)
    best = model(**given).logits[given.input_ids == tokenizer.mask_token_id].softmax(1).topk(5)
    pairs = zip(best.indices.flatten().tolist(), best.values.flatten().tolist(), strict=True)
    return [{"token": tokenizer.decode([id]), "score": score} for id, score in pairs]


def answer(model, source, question, context):
    given = tokens(source, question, context)
    found, rows = model(**given), [r for r, part in enumerate(given.sequence_ids()) if part == 1]
    starts, ends = (
        dict(zip([0, *rows], logits[0, [0, *rows]].softmax(0).tolist(), strict=True))
        for logits in (found.start_logits, found.end_logits)
    )
    score, *span = max((starts[a] * ends[b], a, b) for a in rows for b in rows if 0 <= b - a < 15)
    first, last = (given.word_to_chars(given.token_to_word(row), sequence_index=1) for row in span)
    return {"answer": context[first.start : last.end].strip(), "score": score}


def summary(model, source, text, **settings):
    ids = model.generate(**tokens(source, text), **settings)[0, 1:].tolist()
    decoded = tf.AutoTokenizer.from_pretrained(source).decode(ids, skip_special_tokens=True)
    return {"token_ids": ids, "text": decoded}


def depth(model, source, image, **options):
    processor = image_processor(source, **options)
    found = model(**processor(image, return_tensors="pt"))
    return processor.post_process_depth_estimation(found, [image.size[::-1]])[0][
        "predicted_depth"
    ].numpy()
