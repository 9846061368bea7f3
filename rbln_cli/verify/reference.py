"""The other side, loaded as a user would load it: by transformers' Auto classes, with PEFT for an
adapter, and by sentence-transformers where the checkpoint has its files.

Nothing here may come from our own reading of the checkpoint, or it would repeat our mistakes. The
task and the recipe's keys are the user's own choices, and are followed.
"""

import gc
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from rbln_cli.artifact.reader import Artifact
from rbln_cli.engine.job import Floats
from rbln_cli.errors import RblnError
from rbln_cli.prompt.images.loading import LoadedImage
from rbln_cli.verify import sentence_model

Inputs = dict[str, torch.Tensor]
Messages = Sequence[Mapping[str, str]]
_SIZE_OPTIONS = ("size", "crop_size", "do_center_crop", "keep_aspect_ratio")
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")
_AUTO_CLASSES = {
    "chat": "AutoModelForCausalLM",
    "embed": "AutoModel",
    "classify": "AutoModelForZeroShotImageClassification",
    "retrieve": "AutoModelForPreTraining",
    "fill-mask": "AutoModelForMaskedLM",
    "answer": "AutoModelForQuestionAnswering",
    "summarize": "AutoModelForSeq2SeqLM",
    "depth": "AutoModelForDepthEstimation",
}


class ReferenceFailure(RblnError):
    """The other side cannot do what it was asked, so there is nothing to compare with."""


@contextmanager
def failing_as(what: str) -> Iterator[None]:
    try:
        yield
    except (RblnError, MemoryError):
        raise
    except Exception as error:  # these libraries raise many kinds
        raise ReferenceFailure(f"{what}: {' '.join(str(error).split())}") from None


class Reference:
    def __init__(self, folder: Path, dtype: str, artifact: Artifact) -> None:
        self.folder, self._dtype, self._task = folder, dtype, artifact.manifest.task
        self._adapter_folder: Path | None = None
        self.recipe = recipe = artifact.manifest.recipe
        with failing_as(f"transformers cannot load {folder}"):
            self.config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        self.stored_dtype = str(self.config.dtype).removeprefix("torch.")
        self.has_sentence_files = (
            self._task == "embed"
            and not artifact.manifest.vision
            and (folder / "modules.json").is_file()
        )
        self._image_options = dict(recipe.get("image", {}))
        if self._task == "depth" or "image_size" in recipe:  # a graph has one size
            ours = artifact.json("preprocessor_config.json")
            self._image_options |= {
                key: ours[key] for key in _SIZE_OPTIONS if ours.get(key) is not None
            }
        self._resized = (
            {"interpolate_pos_encoding": True} if recipe.get("interpolate_pos_encoding") else {}
        )
        self.model: Any = None
        self.sentence_model: Any = None

    def load(self) -> None:
        # Its faster attention leaves a soft cap out, and gives no weights.
        plain = self.recipe.get("output_attentions") or getattr(
            self.config.get_text_config(), "attn_logit_softcapping", None
        )
        options: dict[str, Any] = {"dtype": getattr(torch, self._dtype)}
        options |= {"attn_implementation": "eager"} if plain else {}
        if self.has_sentence_files and sentence_model.is_installed():
            with failing_as(f"sentence-transformers cannot load {self.folder}"):
                self.sentence_model = sentence_model.load(self.folder, options, self.recipe)
            self.model = self.sentence_model[0].auto_model
            return
        with failing_as(f"transformers cannot load {self.folder}"):
            loader = self._model_class().from_pretrained
            self.model = loader(self.folder, trust_remote_code=False, **options).eval()

    def _model_class(self) -> Any:
        declared = (self.config.architectures or [""])[0]
        if self._task == "embed" and declared.endswith("WithProjection"):  # no Auto class has it
            return getattr(transformers, declared)
        if self._task == "chat" and self._sees_images:
            return transformers.AutoModelForImageTextToText
        return getattr(transformers, _AUTO_CLASSES[self._task])

    @property
    def _sees_images(self) -> bool:
        return getattr(self.config, "vision_config", None) is not None

    def add_adapter(self, folder: Path, scaling_factor: float, prefixes: dict[str, str]) -> bool:
        """False if its tensors had to be renamed for PEFT to take them."""
        from rbln_cli.verify import peft_adapter

        self._adapter_folder = folder
        with failing_as(f"PEFT cannot load {folder}"):
            landed = peft_adapter.load_adapter(self.model, folder)
            if not landed:
                self.model = self.sentence_model = None
                gc.collect()
                self.load()
                peft_adapter.load_renamed(self.model, folder, prefixes)
            peft_adapter.scale_adapter(self.model, scaling_factor)
        return landed

    @cached_property
    def tokenizer(self) -> Any:
        """An adapter's own, if it was saved with one."""
        if (own := self._adapter_folder) is None:
            return self.base_tokenizer
        if any((own / name).is_file() for name in _TOKENIZER_FILES):
            return _load_tokenizer(own)
        stored = _read(own / "special_tokens_map.json") | _read(own / "tokenizer_config.json")
        named = {key: stored[key] for key in ("bos_token", "eos_token") if stored.get(key)}
        spelt = {k: v["content"] if isinstance(v, dict) else v for k, v in named.items()}
        return _load_tokenizer(self.folder, **spelt) if spelt else self.base_tokenizer

    @cached_property
    def base_tokenizer(self) -> Any:
        return _load_tokenizer(self.folder)

    @cached_property
    def _processor(self) -> Any:
        with failing_as(f"transformers cannot load the processor in {self.folder}"):
            return transformers.AutoProcessor.from_pretrained(
                self.folder, backend="pil", trust_remote_code=False
            )

    @cached_property
    def chat_template(self) -> Any:
        """An adapter's own, wherever transformers would find it, or else the checkpoint's."""
        if folder := self._adapter_folder:
            if (path := folder / "chat_template.jinja").is_file():
                return path.read_text("utf-8")
            for name in ("chat_template.json", "tokenizer_config.json"):
                if isinstance(template := _read(folder / name).get("chat_template"), list):
                    template = {entry["name"]: entry["template"] for entry in template}["default"]
                if template:
                    return template
        own = self._processor.chat_template if self._sees_images else None
        template = own or self.base_tokenizer.chat_template
        return template["default"] if isinstance(template, dict) else template

    def chat_inputs(self, messages: Messages, images: Sequence[LoadedImage] = ()) -> Inputs:
        """The images open the last message. A model with no template takes only that one."""
        pil_images, text = [image.image for image in images], messages[-1]["content"]
        options: dict[str, Any] = {"return_tensors": "pt"}
        with failing_as("transformers cannot make the prompt"):
            if not self.chat_template and pil_images:
                llava = self.config.model_type == "llava_next"
                lead = self._processor.image_token * len(pil_images) if llava else ""
                return self.processor_inputs(lead + text, images)
            if not self.chat_template:
                return dict(self.tokenizer(text, **options))
            options |= {"add_generation_prompt": True, "tokenize": True, "return_dict": True}
            options["chat_template"] = self.chat_template
            if not self._sees_images:
                return dict(self.tokenizer.apply_chat_template(list(messages), **options))
            parted: Any = [
                {"role": one["role"], "content": [{"type": "text", "text": one["content"]}]}
                for one in messages
            ]
            parted[-1]["content"][:0] = [{"type": "image", "image": image} for image in pil_images]
            options["processor_kwargs"] = dict(self._image_options) if pil_images else {}
            return dict(self._processor.apply_chat_template(parted, **options))

    def processor_inputs(self, text: str | None, images: Sequence[LoadedImage]) -> Inputs:
        pil_images = [image.image for image in images] or None
        texts = [text] if text else None  # ColPali's would split a string
        with failing_as(f"transformers' processor for {self.folder} fails"):
            options = {"return_tensors": "pt", **self._image_options}
            return dict(self._processor(images=pil_images, text=texts, **options))

    def text_inputs(self, text: str, pair: str | None, most: int) -> Inputs:
        cut = "only_second" if pair else True
        options = {"truncation": cut, "max_length": most, "split_special_tokens": True}
        with failing_as(f"transformers' tokenizer for {self.folder} fails"):
            return dict(self.tokenizer(text, pair, return_tensors="pt", **options))

    def image_inputs(self, image: LoadedImage) -> Inputs:
        with failing_as(f"transformers' processor for {self.folder} fails"):
            options = {"backend": "pil", "trust_remote_code": False, **self._image_options}
            processor = AutoImageProcessor.from_pretrained(self.folder, **options)
            return dict(processor(image.image, return_tensors="pt"))

    @torch.inference_mode()
    def outputs(self, inputs: Inputs, **wanted: bool) -> dict[str, Floats]:
        """For one input, under our graphs' names."""
        model, given = self.model, self._converted(inputs)
        given.pop("labels", None)
        if hasattr(model, "logit_scale"):  # two towers, of which an input goes through one
            seen = "pixel_values" in given
            found = dict((model.vision_model if seen else model.text_model)(**given, **wanted))
            if project := getattr(model, "visual_projection" if seen else "text_projection", None):
                found["image_embeds" if seen else "text_embeds"] = project(found["pooler_output"])
        else:
            found = dict(model(**given, **wanted))
        for kind in ("hidden_states", "attentions"):
            layers = found.pop(kind, None) or found.get(f"decoder_{kind}", ())
            found |= {f"{kind}.{index}": layer for index, layer in enumerate(layers)}
        return {n: t[0].float().numpy() for n, t in found.items() if isinstance(t, torch.Tensor)}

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
            if name == "token_type_ids":
                inputs[name] = torch.nn.functional.pad(tensor, (0, len(ids) - tensor.shape[1]))
            elif name.startswith(("pixel_", "image_")):
                inputs[name] = tensor
        found = (self.model if images else self.text_generator)(
            **self._converted(inputs), logits_to_keep=torch.tensor(positions), use_cache=False
        )
        return found.logits[0].float().numpy()

    def _converted(self, inputs: Inputs) -> dict[str, Any]:
        found = {
            n: t.to(self.model.dtype) if t.is_floating_point() else t for n, t in inputs.items()
        }
        return found | (self._resized if "pixel_values" in inputs else {})


def _load_tokenizer(folder: Path, **tokens: str) -> Any:
    with failing_as(f"transformers cannot load the tokenizer in {folder}"):
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False, **tokens)


def _read(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.is_file() else {}
