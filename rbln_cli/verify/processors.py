"""Loads a checkpoint's processor with transformers, for text and images alone.

Many processors insist on building a video processor, which needs torchvision. Those are put
together here from transformers' own classes, without their video and audio parts.
"""

import inspect
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import transformers
from transformers.models.auto.image_processing_auto import AutoImageProcessor

_OTHER_MEDIA = ("video_processor", "feature_extractor")


def load_processor(folder: Path) -> Any:
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    kind: Any = transformers.PROCESSOR_MAPPING.get(type(config), None)
    options: dict[str, Any] = {"backend": "pil", "trust_remote_code": False}
    if kind is None or "video_processor" not in kind.get_attributes():
        return transformers.AutoProcessor.from_pretrained(folder, **options)
    if config.model_type == "gemma4_unified":
        # Its own needs torchvision. Gemma 4's gives the same, if a token is a single patch.
        size = config.vision_config.model_patch_size
        images = transformers.Gemma4ImageProcessorPil.from_pretrained(
            folder, patch_size=size, pooling_kernel_size=1
        )
    else:
        images = AutoImageProcessor.from_pretrained(folder, **options)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    stored, _ = kind.get_processor_dict(folder)
    accepted = inspect.signature(kind).parameters.keys() - kind.get_attributes()
    settings = {key: value for key, value in stored.items() if key in accepted}
    return image_and_text_processor(kind, images, tokenizer, **settings)


def image_and_text_processor(kind: Any, images: Any, tokenizer: Any, **settings: Any) -> Any:
    absent = SimpleNamespace(num_frames=None, fps=None)
    others = {name: absent for name in _OTHER_MEDIA if name in kind.get_attributes()}
    with (
        mock.patch.object(kind, "check_argument_for_proper_class"),
        mock.patch(f"{kind.__module__}.num2words", str, create=True),  # SmolVLM's, for videos
    ):
        return kind(image_processor=images, tokenizer=tokenizer, **others, **settings)
