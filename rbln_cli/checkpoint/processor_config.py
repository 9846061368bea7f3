"""Classifies every key of a checkpoint's tokenizer, image processor and processor settings."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from rbln_cli.artifact.manifest import Vision
from rbln_cli.checkpoint.model_config import unsupported, words
from rbln_cli.checkpoint.source import Source
from rbln_cli.prompt.images.processors import IMAGE_PROCESSORS

IMAGE_FILE, PROCESSOR_FILE = "preprocessor_config.json", "processor_config.json"
# transformers builds the tokenizer, and the artifact keeps what it built. So the keys that shape
# it are all honoured, as are the named tokens, whose keys end in `_token`.
TOKENIZER_HONOURED = words("""
    tokenizer_class added_tokens_decoder additional_special_tokens extra_special_tokens
    model_specific_special_tokens add_prefix_space legacy from_slow fix_mistral_regex do_lower_case
    strip_accents tokenize_chinese_chars trim_offsets chat_template model_max_length max_len
    truncation_side split_special_tokens fast_tokenizer_files model_input_names
""")
TOKENIZER_HARMLESS = words("""
    name_or_path processor_class padding_side verbose backend files_loaded
    is_local local_files_only max_length stride truncation_strategy pad_to_multiple_of
    pad_token_type_id errors do_basic_tokenize never_split sp_model_kwargs vocab_size use_fast
    spaces_between_special_tokens use_default_system_prompt special_tokens_map_file tokenizer_file
    full_tokenizer_file response_template response_schema sanitize_control_tokens
    chat_control_tokens fast
""")
_CLEAN_UP = "clean_up_tokenization_spaces"
_CLEAN_UP_BPE = f"{_CLEAN_UP}_for_bpe_even_though_it_will_corrupt_output"
TOKENIZER_KNOWN = TOKENIZER_HONOURED | TOKENIZER_HARMLESS | {"auto_map", _CLEAN_UP, _CLEAN_UP_BPE}

# These are known besides the fields of the family's `ImageProcessor`.
IMAGE_KNOWN = words("""
    image_processor_type feature_extractor_type processor_class default_to_square data_format
    input_data_format device return_tensors disable_grouping image_seq_length return_row_col_info
    do_reduce_labels ensure_multiple_of aspect_ratio_setting do_pad pad_size size_divisor
    do_center_crop crop_size size _valid_processor_keys video_sampling
""")
# The figures among these repeat config.json's, and transformers fails where they disagree.
PROCESSOR_KNOWN = words("""
    image_processor processor_class chat_template image_seq_length image_seq_len patch_size
    vision_feature_select_strategy image_token num_additional_image_tokens num_query_tokens
    visual_prompt_prefix query_prefix video_processor feature_extractor audio_seq_length
    audio_ms_per_token
""")
# These only resize, crop and normalize, so one may stand in for another.
PLAIN = ("Bit", "Blip", "CLIP", "Siglip", "ViT")
# The transformers classes that each of our other image processors matches.
SPECIALIZED = {
    "gemma3": ("Gemma3",),
    "gemma4": ("Gemma4", "Gemma4Unified"),
    "qwen_vl": ("Qwen2VL", "Qwen2_5_VL"),
    "idefics3": ("Idefics3", "SmolVLM"),
    "llava_next": ("LlavaNext",),
    "dpt": ("DPT",),
}


def stored_image_settings(source: Source) -> dict[str, Any]:
    """A PLAIN processor may not be the family's own, so its class's defaults are filled in."""
    import transformers

    stored = source.json(PROCESSOR_FILE).get("image_processor") or source.json(IMAGE_FILE)
    if (kind := _kind(stored)) not in PLAIN:
        return stored
    defaults = getattr(transformers, f"{kind}ImageProcessorPil")
    settings = {
        "resample": int(defaults.resample),
        "do_center_crop": bool(getattr(defaults, "do_center_crop", False)),
        "image_mean": list(defaults.image_mean),
        "image_std": list(defaults.image_std),
        **{key: value for key, value in stored.items() if value is not None},
    }
    if type(side := settings.get("size")) is int:
        square = settings.get("default_to_square", defaults.default_to_square)
        settings["size"] = {"height": side, "width": side} if square else {"shortest_edge": side}
    return settings


def _kind(stored: Mapping[str, Any]) -> str | None:
    name = stored.get("image_processor_type") or stored.get("feature_extractor_type")
    return re.sub("(ImageProcessor|FeatureExtractor)(Fast|Pil)?$", "", str(name)) if name else None


def check_images(source: Source, vision: Vision) -> None:
    stored = stored_image_settings(source)
    if (kind := _kind(stored)) not in (None, *SPECIALIZED.get(vision.processor, PLAIN)):
        raise unsupported(source.name, IMAGE_FILE, f"the image processor {kind}")
    if stored.get("do_pad") and (stored.get("pad_size") or stored.get("size_divisor")):
        raise unsupported(source.name, IMAGE_FILE, "do_pad")


def check_chat_tokenizer(source: Source) -> None:
    if source.json("tokenizer_config.json").get("split_special_tokens"):
        raise unsupported(source.name, "tokenizer_config.json", "split_special_tokens")


def caveats(source: Source, generates_text: bool) -> Iterator[str]:
    stored = source.json("tokenizer_config.json")
    for file in ("tokenizer_config.json", IMAGE_FILE, PROCESSOR_FILE):
        if source.json(file).get("auto_map"):
            yield f"The auto_map of the checkpoint's {file} names code that is never run"
    asks_clean_up = generates_text and stored.get(_CLEAN_UP)
    if asks_clean_up and (stored.get(_CLEAN_UP_BPE) or not _is_bpe(source)):
        yield f"The tokenizer's {_CLEAN_UP} is ignored: a reply keeps any space before a comma"


def _is_bpe(source: Source) -> bool:
    return source.json("tokenizer.json").get("model", {}).get("type", "BPE") == "BPE"


def unknown_keys(source: Source, vision: Vision | None) -> dict[str, list[str]]:
    tokenizer = source.json("tokenizer_config.json").keys() - TOKENIZER_KNOWN
    by_file = {"tokenizer_config.json": [key for key in tokenizer if not key.endswith("_token")]}
    if vision:
        known = IMAGE_KNOWN | {"auto_map", *IMAGE_PROCESSORS[vision.processor].__struct_fields__}
        stored = stored_image_settings(source).items()
        by_file[IMAGE_FILE] = [k for k, value in stored if k not in known and value is not None]
        by_file[PROCESSOR_FILE] = [*source.json(PROCESSOR_FILE).keys() - PROCESSOR_KNOWN]
    return by_file
