"""The other side: transformers' own model and processor, with PEFT for an adapter."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from rbln_cli.artifact.reader import Artifact
from rbln_cli.compiler.source import Source
from rbln_cli.engine.job import Floats
from rbln_cli.errors import RblnError
from rbln_cli.prompt.picture import Picture

Inputs = dict[str, torch.Tensor]
_SIZE_OPTIONS = ("size", "crop_size", "do_center_crop", "keep_aspect_ratio")


class Reference:
    def __init__(self, source: Source, dtype: str, artifact: Artifact) -> None:
        self._source, recipe, config = source, artifact.manifest.recipe, source.config()
        kind = getattr(transformers, source.architecture)
        self.stored_dtype = str(config.dtype).removeprefix("torch.")
        self._image_options = dict(recipe.get("image", {}))
        if artifact.manifest.task == "depth" or "image_size" in recipe:
            ours = artifact.json("preprocessor_config.json")
            self._image_options |= {
                key: ours[key] for key in _SIZE_OPTIONS if ours.get(key) is not None
            }
        self._resized = (
            {"interpolate_pos_encoding": True} if recipe.get("interpolate_pos_encoding") else {}
        )
        # Its faster attention leaves a soft cap out, and gives no weights.
        plain = recipe.get("output_attentions") or getattr(
            config.get_text_config(), "attn_logit_softcapping", None
        )
        options = {
            "dtype": getattr(torch, dtype),
            "attn_implementation": "eager" if plain else None,
        }
        try:
            self.model = kind.from_pretrained(source.path, **options).eval()
        except Exception as fault:  # its loaders raise many kinds
            raise RblnError(f"transformers cannot load {source.name}: {fault}") from None

    def add_adapter(self, folder: Path, scaling_factor: float, prefixes: dict[str, str]) -> None:
        from rbln_cli.verify.peft_adapter import apply_adapter

        apply_adapter(self.model, folder, scaling_factor, prefixes)

    @contextmanager
    def _preparing(self, kind: Any, **options: Any) -> Iterator[Any]:
        try:
            with warnings.catch_warnings(action="ignore"):
                yield kind.from_pretrained(self._source.path, **options)
        except Exception as fault:
            raise RblnError(
                f"transformers' processor for {self._source.name} fails: {fault}"
            ) from None

    def processor_inputs(self, question: str | None, pictures: Sequence[Picture]) -> Inputs:
        images, options = [picture.image for picture in pictures] or None, self._image_options
        with self._preparing(transformers.AutoProcessor, backend="pil") as processor:
            if not processor.chat_template or self._source.family.task != "chat":
                lead = processor.image_token if self.model.config.model_type == "llava_next" else ""
                text = [lead + question] if question else None  # ColPali's would split a string
                return dict(processor(images=images, text=text, return_tensors="pt", **options))
            content = [{"type": "image", "image": image} for image in images or ()]
            found = processor.apply_chat_template(
                [{"role": "user", "content": [*content, {"type": "text", "text": question}]}],
                add_generation_prompt=True,
                tokenize=True,
                return_dict=True,
                return_tensors="pt",
                processor_kwargs=options,
            )
            return dict(found)

    def text_inputs(self, text: str, pair: str | None, most: int) -> Inputs:
        cut = "only_second" if pair else True
        with self._preparing(transformers.AutoTokenizer) as tokenizer:
            options = {"truncation": cut, "max_length": most, "split_special_tokens": True}
            return dict(tokenizer(text, pair, return_tensors="pt", **options))

    def picture_inputs(self, picture: Picture) -> Inputs:
        with self._preparing(AutoImageProcessor, backend="pil", **self._image_options) as processor:
            return dict(processor(picture.image, return_tensors="pt"))

    @torch.inference_mode()
    def outputs(self, inputs: Inputs, **wanted: bool) -> dict[str, Floats]:
        """For one input, under our graphs' names."""
        model, given = self.model, self._converted(inputs)
        given.pop("labels", None)
        if self._source.architecture == "CLIPModel":
            seen = "pixel_values" in given
            found = dict((model.vision_model if seen else model.text_model)(**given, **wanted))
            project = model.visual_projection if seen else model.text_projection
            found["image_embeds" if seen else "text_embeds"] = project(found["pooler_output"])
        else:
            found = dict(model(**given, **wanted))
        for kind in ("hidden_states", "attentions"):
            layers = found.pop(kind, None) or found.get(f"decoder_{kind}", ())
            found |= {f"{kind}.{index}": layer for index, layer in enumerate(layers)}
        return {n: t[0].float().numpy() for n, t in found.items() if isinstance(t, torch.Tensor)}

    @torch.inference_mode()
    def logits(
        self, ids: list[int], positions: Sequence[int], pictures: Inputs | None = None
    ) -> Floats:
        """`pictures` are the processor's inputs for a prompt that `ids` start with."""
        inputs = {"input_ids": torch.tensor([ids])}
        for name, tensor in (pictures or {}).items():
            if name == "token_type_ids":
                inputs[name] = torch.nn.functional.pad(tensor, (0, len(ids) - tensor.shape[1]))
            elif name.startswith(("pixel_", "image_")):
                inputs[name] = tensor
        alone = self.model.config.model_type == "blip-2" and not pictures  # it insists on one
        found = (self.model.language_model if alone else self.model)(
            **self._converted(inputs), logits_to_keep=torch.tensor(positions), use_cache=False
        )
        return found.logits[0].float().numpy()

    def _converted(self, inputs: Inputs) -> dict[str, Any]:
        found = {
            n: t.to(self.model.dtype) if t.is_floating_point() else t for n, t in inputs.items()
        }
        return found | (self._resized if "pixel_values" in inputs else {})
