"""Configs with the sizes of the shipped recipes' models, so that a dry run needs no download."""

import transformers as tf

from benchmarks import shapes
from benchmarks.true_shapes import EMBEDDING_GEMMA


def sizes(hidden, intermediate, layers, heads, **more):
    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    return dict(zip(names, (hidden, intermediate, layers, heads), strict=True)) | more


def language(*shape, kv, vocab, positions, **more):
    more |= {"num_key_value_heads": kv, "vocab_size": vocab, "max_position_embeddings": positions}
    return sizes(*shape, **more)


HALF = {"dtype": "bfloat16"}
GEMMA = language(2048, 16384, 18, 8, kv=1, vocab=256_000, positions=8192)
MISTRAL = language(4096, 14336, 32, 32, kv=8, vocab=32768, positions=32768, sliding_window=None)
QWEN3 = language(1024, 3072, 28, 16, kv=8, vocab=151_936, positions=32768, **HALF)
DINOV2 = {"hidden_size": 384, "num_attention_heads": 6, "image_size": 518, "patch_size": 14}
OPT = {"hidden_size": 2560, "ffn_dim": 10240, "num_hidden_layers": 32, "num_attention_heads": 32}
# Where no sizes are given, the class's defaults are the model's.
SHAPES = {
    "bart": ("BartForConditionalGeneration", {}),
    "bert": ("BertForMaskedLM", {}),
    "bert-squad": ("BertForQuestionAnswering", {"vocab_size": 28996}),
    "minilm": ("BertModel", sizes(384, 1536, 6, 12)),
    "reranker": ("BertForSequenceClassification", sizes(384, 1536, 6, 12, num_labels=1)),
    "ner": ("BertForTokenClassification", {"vocab_size": 28996, "num_labels": 9}),
    "sentiment": ("DistilBertForSequenceClassification", {}),
    "mpnet": ("MPNetModel", {"max_position_embeddings": 514}),
    "modernbert": ("ModernBertForMaskedLM", {}),
    "embeddinggemma": ("Gemma3TextModel", EMBEDDING_GEMMA),
    "clip": ("CLIPModel", {}),
    "siglip": ("SiglipModel", {}),
    "dinov2": ("Dinov2Model", DINOV2),
    "depth-anything": ("DepthAnythingForDepthEstimation", {}),
    "gemma": ("GemmaForCausalLM", GEMMA | HALF),
    "gemma2": ("Gemma2ForCausalLM", HALF),
    "mistral": ("MistralForCausalLM", MISTRAL | HALF),
    "opt": ("OPTForCausalLM", {}),
    "qwen2": (
        "Qwen2ForCausalLM",
        language(896, 4864, 24, 14, kv=2, vocab=151_936, positions=32768, **HALF),
    ),
    "qwen3": ("Qwen3ForCausalLM", QWEN3),
    "qwen3-embed": ("Qwen3ForCausalLM", QWEN3),
    "blip2": (
        "Blip2ForConditionalGeneration",
        {"text_config": OPT | {"model_type": "opt"}, "image_token_index": 50265},
    ),
    "llava-next": (
        "LlavaNextForConditionalGeneration",
        {"text_config": MISTRAL | {"model_type": "mistral"}} | HALF,
    ),
    "colpali": ("ColPaliForRetrieval", HALF),
}


def config(recipe):
    if recipe.startswith("gemma3"):
        return shapes.config("1b" if "1b" in recipe else "4b")
    architecture, keys = SHAPES[recipe]
    if recipe == "colpali":
        keys = keys | {"vlm_config": tf.PaliGemmaConfig()}
        keys["vlm_config"].vision_config.image_size = 448
    return getattr(tf, architecture).config_class(architectures=[architecture], **keys)
