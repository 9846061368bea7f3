"""Tiny tokenizers, built as the real ones are."""

import json

import transformers as tf
from tokenizers import (
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

from rbln_cli.verify.inputs import TEXT

GEMMA_SPECIALS = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "<start_of_turn>", "<end_of_turn>"]
GEMMA_SPECIALS += ["<start_of_image>", "<end_of_image>"]
GEMMA_TEMPLATE = """{{ bos_token }}
{%- set turns = messages | rejectattr('role', 'eq', 'system') | list -%}
{%- macro body(content) -%}
  {%- if content is string -%}{{ content | trim }}
  {%- else -%}{%- for part in content -%}
    {{ '<start_of_image>' if part.type == 'image' else part.text | trim }}
  {%- endfor -%}{%- endif -%}
{%- endmacro -%}
{%- for turn in turns -%}
  {%- if (turn.role == 'user') == loop.index is even -%}{{ raise_exception('roles must alternate') }}{%- endif -%}
  {{ '<start_of_turn>' ~ {'user': 'user', 'assistant': 'model'}[turn.role] ~ '\\n' }}
  {%- if loop.first and messages[0].role == 'system' -%}{{ body(messages[0].content) ~ '\\n\\n' }}{%- endif -%}
  {{ body(turn.content) ~ '<end_of_turn>\\n' }}
{%- endfor -%}
{%- if add_generation_prompt -%}{{ '<start_of_turn>model\\n' }}{%- endif -%}"""  # noqa: E501
PLAIN_TEMPLATE = """{% for turn in messages %}<|im_start|>{{ turn.role }}
{% if turn.content is string %}{{ turn.content }}{% else %}{% for part in turn.content %}\
{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}{% endif %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


def gemma_tokenizer():
    """Byte fallback, and an image token that comes last, past the embedding table."""
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
    learner.train_from_iterator([TEXT], trainers.BpeTrainer(vocab_size=120, show_progress=False))
    learned = json.loads(learner.to_str())["model"]
    pieces = [*GEMMA_SPECIALS, *(f"<0x{byte:02X}>" for byte in range(256)), *learned["vocab"]]
    vocab = {piece: id for id, piece in enumerate(pieces)}
    merges = [tuple(merge) for merge in learned["merges"]]
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens([*GEMMA_SPECIALS, "<image_soft_token>"])
    tokenizer.post_processor = processors.TemplateProcessing("<bos> $A", None, [("<bos>", 2)])
    names = {"boi": "<start_of_image>", "eoi": "<end_of_image>", "image": "<image_soft_token>"}
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<bos>",
        eos_token="<eos>",
        pad_token="<pad>",
        extra_special_tokens={f"{name}_token": text for name, text in names.items()},
        chat_template=GEMMA_TEMPLATE,
    )


def byte_level_tokenizer(frame=None, template=PLAIN_TEMPLATE):
    """`frame` puts tokens around each text, as in "<|im_start|> $A"."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    specials = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<image>", "<global-img>"]
    specials += ["<fake_token_around_image>", "<end_of_utterance>"]
    trainer = trainers.BpeTrainer(
        vocab_size=330,
        special_tokens=specials,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([TEXT], trainer)
    if frame:
        ends = [("<|im_start|>", 1), ("<|im_end|>", 2)]
        tokenizer.post_processor = processors.TemplateProcessing(frame, None, ends)
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<|im_start|>",
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        chat_template=template,
    )


def qwen_vl_tokenizer():
    """The three image tokens have the last ids of a tiny Llama's vocabulary."""
    template = PLAIN_TEMPLATE.replace("<image>", "<|vision_start|><|image_pad|><|vision_end|>")
    tokenizer = byte_level_tokenizer(template=template)
    tokenizer.add_tokens(["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"], True)
    return tokenizer


def gemma4_tokenizer():
    """Its template writes the image token itself, and its processor insists on audio's names."""
    tokenizer = gemma_tokenizer()
    names = {"boi": "<start_of_image>", "eoi": "<end_of_image>", "image": "<image_soft_token>"}
    names |= dict.fromkeys(("audio", "boa", "eoa"), "<mask>")
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer.backend_tokenizer,
        bos_token="<bos>",
        eos_token="<eos>",
        pad_token="<pad>",
        extra_special_tokens={f"{name}_token": text for name, text in names.items()},
        chat_template=GEMMA_TEMPLATE.replace("<start_of_image>", "<image_soft_token>"),
    )


def word_piece_tokenizer():
    letters = "abcdefghijklmnopqrstuvwxyz0123456789"
    words = dict.fromkeys(word for word in TEXT.lower().split() if word.isalpha())
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *".,;:?![]"]
    pieces = dict.fromkeys([*pieces, *(f"##{letter}" for letter in letters), *words])
    return tf.BertTokenizer({piece: id for id, piece in enumerate(pieces)})


ROBERTA_SPECIALS = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]


def roberta_tokenizer():
    """Its mask takes the space before it."""
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = trainers.BpeTrainer(
        vocab_size=330,
        special_tokens=ROBERTA_SPECIALS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    learner.train_from_iterator([TEXT], trainer)
    learned = json.loads(learner.to_str())["model"]
    mask = tf.AddedToken("<mask>", lstrip=True, special=True)
    return tf.RobertaTokenizer(learned["vocab"], [*map(tuple, learned["merges"])], mask_token=mask)


def unigram_tokenizer():
    """Its control tokens are words of its vocabulary too, and it splits only at spaces."""
    words = dict.fromkeys(f"▁{word}" for word in TEXT.split() if word.isalpha())
    pieces = [*list(words)[:200], "▁", *map(chr, range(33, 127)), *"東京都"]
    scored = [(piece, -1 - number / 100) for number, piece in enumerate(pieces)]
    return tf.XLMRobertaTokenizer([(token, 0.0) for token in ROBERTA_SPECIALS] + scored)
