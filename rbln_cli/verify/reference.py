"""The reference, loaded as a user would load it: by transformers' Auto classes, with PEFT for an
adapter, and by sentence-transformers where the checkpoint has its files.

Nothing here may come from our own reading of the checkpoint, or it would repeat our mistakes. The
task and the recipe's keys are the user's own choices, and are followed. The one exception is the
size of an image where the tower takes any, which both sides have from the artifact's settings.
"""

import gc
import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import torch
import transformers
from transformers.models.auto.image_processing_auto import AutoImageProcessor
from transformers.utils.quantization_config import Mxfp4Config

from rbln_cli.engine.job import Floats
from rbln_cli.prompt.images.loading import LoadedImage
from rbln_cli.prompt.images.processors import make_image_processor
from rbln_cli.prompt.images.processors.qwen_vl import QwenVlProcessor
from rbln_cli.recipe.schema import Generation
from rbln_cli.sampling import template_variables
from rbln_cli.tasks.base.model import LoadedModel
from rbln_cli.verify import sentence_model
from rbln_cli.verify.errors import reference_errors
from rbln_cli.verify.processors import load_processor

Inputs = dict[str, torch.Tensor]
Messages = Sequence[Mapping[str, str]]
_SIZE_OPTIONS = ("size", "crop_size", "do_center_crop", "keep_aspect_ratio")
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")


class Reference:
    def __init__(self, folder: Path, dtype: str, ours: LoadedModel[Any]) -> None:
        self.folder, self._dtype = folder, dtype
        self._task, self._has_labels = ours.task, bool(ours.manifest.classes)
        self._adapter_folder: Path | None = None
        self.recipe = recipe = ours.manifest.recipe
        with reference_errors(f"transformers cannot load {folder}"):
            self.config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        self.stored_dtype = str(self.config.dtype).removeprefix("torch.")
        is_text_embedder = self._task.name == "embed" and not ours.manifest.vision
        self.has_sentence_files = is_text_embedder and (folder / "modules.json").is_file()
        self._image_options = dict(recipe.get("image", {}))
        # These checkpoints take any image size, but a graph has only the size that was compiled.
        if self._task.name == "depth" or "image_size" in recipe:
            stored = ours.artifact.json("preprocessor_config.json")
            self._image_options |= {
                k: stored[k] for k in _SIZE_OPTIONS if stored.get(k) is not None
            }
        if ours.manifest.vision and (patches := ours.manifest.vision.patches):
            for key in ("min_pixels", "max_pixels"):  # the budget's `size` takes these in
                self._image_options.pop(key, None)
            self._image_options |= _budget_options(ours, patches.default_tokens)
        self.model: Any = None
        self.sentence_model: Any = None

    def load(self) -> None:
        options: dict[str, Any] = {"dtype": getattr(torch, self._dtype)}
        soft_cap = getattr(self.config.get_text_config(), "attn_logit_softcapping", None)
        if soft_cap or self.recipe.get("output_attentions"):  # SDPA supports neither
            options["attn_implementation"] = "eager"
        options["experts_implementation"] = "eager"  # the grouped one takes only some sizes
        if (getattr(self.config, "quantization_config", None) or {}).get("quant_method") == "mxfp4":
            options["quantization_config"] = Mxfp4Config(dequantize=True)
        reranks = self._task.name == "rerank"
        if (self.has_sentence_files or reranks) and sentence_model.is_installed():
            load = sentence_model.load_reranker if reranks else sentence_model.load
            with reference_errors(f"sentence-transformers cannot load {self.folder}"):
                self.sentence_model = load(self.folder, options, self.recipe)
            self.model = self.sentence_model[0].auto_model
            return
        with reference_errors(f"transformers cannot load {self.folder}"):
            loader = self._model_class().from_pretrained
            self.model = loader(self.folder, trust_remote_code=False, **options).eval()
        if "quantization_config" in options:  # transformers 5.15 unpacks MXFP4 to bfloat16
            for weight in self.model.parameters():
                weight.data = weight.data.to(options["dtype"])

    def _model_class(self) -> Any:
        declared = (self.config.architectures or [""])[0]
        if self._task.name == "embed" and declared.endswith("WithProjection"):
            return getattr(transformers, declared)  # no Auto class has CLIP's projection
        if self._task.name == "chat" and self._has_vision:
            return transformers.AutoModelForImageTextToText
        return getattr(transformers, self._task.auto_class)

    @property
    def _has_vision(self) -> bool:
        return getattr(self.config, "vision_config", None) is not None

    def add_adapter(self, folder: Path, scaling_factor: float, prefixes: dict[str, str]) -> bool:
        """False if its tensors had to be renamed for PEFT to take them."""
        from rbln_cli.verify import peft_adapter

        self._adapter_folder = folder
        with reference_errors(f"PEFT cannot load {folder}"):
            is_loaded = peft_adapter.load_adapter(self.model, folder)
            if not is_loaded:
                self.model = self.sentence_model = None
                gc.collect()
                self.load()
                peft_adapter.load_renamed(self.model, folder, prefixes)
            peft_adapter.scale_adapter(self.model, scaling_factor)
        return is_loaded

    @cached_property
    def tokenizer(self) -> Any:
        """An adapter's own, if it was saved with one."""
        if (folder := self._adapter_folder) is None:
            return self.base_tokenizer
        if any((folder / name).is_file() for name in _TOKENIZER_FILES):
            return _load_tokenizer(folder)
        stored = _read_json(folder / "special_tokens_map.json")
        stored |= _read_json(folder / "tokenizer_config.json")
        named = {key: stored[key] for key in ("bos_token", "eos_token") if stored.get(key)}
        tokens = {k: v["content"] if isinstance(v, dict) else v for k, v in named.items()}
        return _load_tokenizer(self.folder, **tokens) if tokens else self.base_tokenizer

    @cached_property
    def base_tokenizer(self) -> Any:
        return _load_tokenizer(self.folder)

    @cached_property
    def _processor(self) -> Any:
        with reference_errors(f"transformers cannot load the processor in {self.folder}"):
            return load_processor(self.folder)

    @cached_property
    def chat_template(self) -> Any:
        """An adapter's own, wherever transformers would find it, or else the checkpoint's."""
        if folder := self._adapter_folder:
            if (path := folder / "chat_template.jinja").is_file():
                return path.read_text("utf-8")
            for name in ("chat_template.json", "tokenizer_config.json"):
                if isinstance(template := _read_json(folder / name).get("chat_template"), list):
                    template = {entry["name"]: entry["template"] for entry in template}["default"]
                if template:
                    return template
        processor_template = self._processor.chat_template if self._has_vision else None
        template = processor_template or self.base_tokenizer.chat_template
        return template["default"] if isinstance(template, dict) else template

    def as_given(self, messages: Messages) -> list[Any]:
        """A processor takes each content as a list of parts, which a template may render otherwise
        than the same text alone."""
        if not self._has_vision:
            return list(messages)
        return [
            {"role": message["role"], "content": [{"type": "text", "text": message["content"]}]}
            for message in messages
        ]

    def chat_inputs(self, messages: Messages, images: Sequence[LoadedImage] = ()) -> Inputs:
        """The images open the last message. A model with no template takes only that one."""
        pil_images = [image.image for image in images]
        text = messages[-1]["content"]
        options: dict[str, Any] = {"return_tensors": "pt"}
        with reference_errors("transformers cannot make the prompt"):
            if not self.chat_template and pil_images:
                llava = self.config.model_type == "llava_next"
                prefix = self._processor.image_token * len(pil_images) if llava else ""
                return self.processor_inputs(prefix + text, images)
            if not self.chat_template:
                return dict(self.tokenizer(text, **options))
            options |= {"add_generation_prompt": True, "tokenize": True, "return_dict": True}
            options["chat_template"] = self.chat_template
            generation = msgspec.convert(self.recipe.get("generation", {}), Generation)
            options |= template_variables(generation)
            if not self._has_vision:
                return dict(self.tokenizer.apply_chat_template(list(messages), **options))
            with_parts = self.as_given(messages)
            with_parts[-1]["content"][:0] = [
                {"type": "image", "image": image} for image in pil_images
            ]
            options["processor_kwargs"] = dict(self._image_options) if pil_images else {}
            return dict(self._processor.apply_chat_template(with_parts, **options))

    def processor_inputs(self, text: str | None, images: Sequence[LoadedImage]) -> Inputs:
        pil_images = [image.image for image in images] or None
        texts = [text] if text else None  # ColPali's would split a string
        with reference_errors(f"transformers' processor for {self.folder} fails"):
            options = {"return_tensors": "pt", **self._image_options}
            return dict(self._processor(images=pil_images, text=texts, **options))

    def text_inputs(
        self, text: str, pair: str | None, max_length: int, cut: str = "only_second"
    ) -> Inputs:
        truncation = cut if pair else True
        options = {"truncation": truncation, "max_length": max_length, "split_special_tokens": True}
        with reference_errors(f"transformers' tokenizer for {self.folder} fails"):
            return dict(self.tokenizer(text, pair, return_tensors="pt", **options))

    def image_inputs(self, image: LoadedImage) -> Inputs:
        with reference_errors(f"transformers' processor for {self.folder} fails"):
            options = {"backend": "pil", "trust_remote_code": False, **self._image_options}
            processor = AutoImageProcessor.from_pretrained(self.folder, **options)
            return dict(processor(image.image, return_tensors="pt"))

    @torch.inference_mode()
    def outputs(self, inputs: Inputs) -> dict[str, Floats]:
        """For one input, under our graphs' names."""
        model, arguments = self.model, self._converted(inputs)
        arguments.pop("labels", None)
        if self.recipe.get("output_hidden_states") or self._has_labels:
            arguments["output_hidden_states"] = True
        if hasattr(model, "logit_scale"):  # CLIP: an input goes through one of two towers
            is_image = "pixel_values" in arguments
            tower = model.vision_model if is_image else model.text_model
            outputs = dict(tower(**arguments))
            projection = "visual_projection" if is_image else "text_projection"
            if project := getattr(model, projection, None):
                name = "image_embeds" if is_image else "text_embeds"
                outputs[name] = project(outputs["pooler_output"])
        else:
            outputs = dict(model(**arguments))
        if self._has_labels:
            outputs["last_hidden_state"] = outputs["hidden_states"][-1]
        for kind in ("hidden_states", "attentions"):
            layers = outputs.pop(kind, None) or outputs.get(f"decoder_{kind}", ())
            outputs |= {f"{kind}.{index}": layer for index, layer in enumerate(layers)}
        return {n: t[0].float().numpy() for n, t in outputs.items() if isinstance(t, torch.Tensor)}

    @property
    def text_generator(self) -> Any:
        """The model to give a prompt with no image. BLIP-2 itself insists on one."""
        if self.config.model_type != "blip-2":
            return self.model
        self.model.language_model.generation_config = self.model.generation_config
        return self.model.language_model

    @torch.inference_mode()
    def logits(
        self, ids: list[int], positions: Sequence[int], images: Inputs | None = None
    ) -> Floats:
        """`images` are the processor's inputs for a prompt that `ids` start with."""
        inputs = {"input_ids": torch.tensor([ids])}
        for name, tensor in (images or {}).items():
            if name in ("token_type_ids", "mm_token_type_ids"):
                inputs[name] = torch.nn.functional.pad(tensor, (0, len(ids) - tensor.shape[1]))
            elif name.startswith(("pixel_", "image_")):
                inputs[name] = tensor
        model = self.model if images else self.text_generator
        keep = torch.tensor(positions)
        outputs = model(**self._converted(inputs), logits_to_keep=keep, use_cache=False)
        return outputs.logits[0].float().numpy()

    def _converted(self, inputs: Inputs) -> dict[str, Any]:
        converted: dict[str, Any] = {
            name: tensor.to(self.model.dtype) if tensor.is_floating_point() else tensor
            for name, tensor in inputs.items()
        }
        if "pixel_values" in inputs and self.recipe.get("interpolate_pos_encoding"):
            converted["interpolate_pos_encoding"] = True
        return converted


def _budget_options(ours: LoadedModel[Any], max_tokens: int) -> dict[str, Any]:
    """The artifact's max_image_tokens, in the terms of transformers' image processor."""
    assert ours.manifest.vision
    stored = ours.artifact.json("preprocessor_config.json")
    processor = make_image_processor(ours.manifest.vision, stored)
    if not isinstance(processor, QwenVlProcessor):
        return {"max_soft_tokens": max_tokens}
    least, most = processor.areas(max_tokens)
    return {"size": {"shortest_edge": least, "longest_edge": most}}


def _load_tokenizer(folder: Path, **tokens: str) -> Any:
    with reference_errors(f"transformers cannot load the tokenizer in {folder}"):
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False, **tokens)


def _read_json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.is_file() else {}
