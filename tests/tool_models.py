"""Tiny models whose templates write calls as each family's does, and scripts for their replies."""

import re
import shutil

import numpy as np
import transformers as tf

from tests import tiny, vocabularies

WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "The forecast for a city.",
        "parameters": {
            "type": "object",
            "properties": {
                "city": {"type": "string", "maxLength": 12, "description": "Its name"},
                "days": {"type": "integer", "minimum": 1, "maximum": 7, "description": "How many"},
                "unit": {"type": "string", "enum": ["C", "F"], "description": "Of temperature"},
            },
            "required": ["city", "days"],
        },
    },
}
CLOCK = {"type": "function", "function": {"name": "get_time", "description": "The time."}}
TOOLS = [WEATHER, CLOCK]

_TEMPLATE = """{% if tools %}<|im_start|>tools HINT {{ tools | tojson }}<|im_end|>{% endif %}\
{% for turn in messages %}<|im_start|>{{ turn.role }}
{{ turn.content }}{% if turn.tool_calls %}{{ turn.tool_calls | tojson }}{% endif %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is defined and not enable_thinking %}THOUGHT{% endif %}{% endif %}"""
THOUGHTS = {"gemma4": "<|channel>thought\n{}<channel|>", "mistral": "[THINK]{}[/THINK]"}
THOUGHTS |= dict.fromkeys(("hermes", "qwen_xml"), "<think>\n{}\n</think>\n\n")
THOUGHTS["harmony"] = "<|channel|>analysis<|message|>{}<|end|><|start|>assistant"
# A call for the weather in Oslo, and what comes between two.
_JSON = '{"city": "Oslo", "days": 2}'
_NAMED = f'{{"name": "get_weather", "arguments": {_JSON}}}'
_XML = "<parameter=city>\nOslo\n</parameter>\n<parameter=days>\n2\n</parameter>\n"
CALLS = {
    "hermes": f"<tool_call>\n{_NAMED}\n</tool_call>",
    "qwen_xml": f"<tool_call>\n<function=get_weather>\n{_XML}</function>\n</tool_call>",
    "llama3": _NAMED.replace("arguments", "parameters"),
    "mistral": f"[TOOL_CALLS]get_weather[ARGS]{_JSON}",
    "mistral_list": f"[TOOL_CALLS] [{_NAMED}]",
    "granite": f"<|tool_call|>[{_NAMED}]",
    "gemma4": '<|tool_call>call:get_weather{city:<|"|>Oslo<|"|>,days:2}<tool_call|>',
    "harmony": "<|channel|>commentary to=functions.get_weather <|constrain|>json<|message|>"
    + _JSON,
}
_MORE = {"llama3": "<|start_header_id|>ipython<|python_tag|>", "granite": "<|start_of_role|>"}
_MORE["harmony"] = THOUGHTS["harmony"]
_PLAIN_TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>"]


def save(syntax, folder, template=None, has_tags=True):
    """With `template`, its own control tokens. Without `has_tags`, Qwen's tags are plain text."""
    if template is None:
        hint = CALLS[syntax] + _MORE.get(syntax, "") + "<tool_response>"
        thought = "" if syntax == "harmony" else THOUGHTS.get(syntax, "").format("")
        template = _TEMPLATE.replace("HINT", f"{{% raw %}}{hint}{{% endraw %}}")
        template = template.replace("THOUGHT", thought)
    controls = re.findall(r'<\|[\w"]+\|?>|<\w+\|>|\[/?[A-Z_]{4,}\]', template)
    backend = vocabularies.byte_level_tokenizer().backend_tokenizer
    backend.add_special_tokens([*controls, "<|constrain|>"])
    if has_tags:
        backend.add_tokens([tf.AddedToken(tag, normalized=False) for tag in _PLAIN_TAGS])
    named = {"bos_token": "<|endoftext|>", "eos_token": "<|im_end|>"}
    tokenizer = tf.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=template, **named
    )
    shutil.rmtree(folder, ignore_errors=True)
    tiny.save("llama", folder, vocab_size=len(tokenizer), max_position_embeddings=4096)
    tokenizer.save_pretrained(folder)
    return folder


def script(model, text, **fields):
    """Has the model say `text` and then end, as far as its reply's grammar allows."""
    reply = model.prepare(model.parse({"prompt": "Hi", "temperature": 0, **fields}))
    ids = [*model.prompts.tokenizer.encode(text, False), model.prompts.end_id]
    for id in ids:
        logits = np.zeros(model.decoder.vocab_size, np.float32)
        logits[id] = 1
        if reply.next_token(logits) is None or reply.token_ids[-1] != id:
            break
    return reply.completion(), reply.token_ids in (ids, ids[:-1])
