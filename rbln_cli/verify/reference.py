"""The other side: transformers' own model and processor, with PEFT for an adapter."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from rbln_cli.compiler.source import Source
from rbln_cli.engine.job import Floats
from rbln_cli.errors import RblnError
from rbln_cli.prompt.picture import Picture


class Reference:
    def __init__(self, source: Source, dtype: str) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self._source = source
        kind = getattr(transformers, source.architecture)
        self.stored_dtype = str(source.config().dtype).removeprefix("torch.")
        try:
            self.model = kind.from_pretrained(source.path, dtype=getattr(torch, dtype)).eval()
        except Exception as fault:  # its loaders raise many kinds
            raise RblnError(f"transformers cannot load {source.name}: {fault}") from None

    def add_adapter(self, folder: Path, scaling_factor: float, prefixes: dict[str, str]) -> None:
        from rbln_cli.verify.peft_adapter import apply_adapter

        apply_adapter(self.model, folder, scaling_factor, prefixes)

    def processor_inputs(
        self, question: str, pictures: Sequence[Picture], options: dict[str, Any]
    ) -> dict[str, torch.Tensor]:
        """`options` are the recipe's, for the image processor."""
        content = [{"type": "image", "image": picture.image} for picture in pictures]
        messages = [{"role": "user", "content": [*content, {"type": "text", "text": question}]}]
        try:
            with warnings.catch_warnings(action="ignore"):
                processor = transformers.AutoProcessor.from_pretrained(
                    self._source.path, backend="pil"
                )
                found = processor.apply_chat_template(
                    messages,
                    add_generation_prompt=True,
                    tokenize=True,
                    return_dict=True,
                    return_tensors="pt",
                    processor_kwargs=options,
                )
        except Exception as fault:
            raise RblnError(
                f"transformers' processor for {self._source.name} fails: {fault}"
            ) from None
        return dict(found)

    @torch.inference_mode()
    def logits(
        self, ids: list[int], positions: Sequence[int], pictures: dict[str, Any] | None = None
    ) -> Floats:
        """`pictures` are the processor's inputs for a prompt that `ids` start with."""
        inputs = {"input_ids": torch.tensor([ids])}
        for name, tensor in (pictures or {}).items():
            if name == "token_type_ids":
                inputs[name] = torch.nn.functional.pad(tensor, (0, len(ids) - tensor.shape[1]))
            elif name.startswith("pixel_"):
                inputs[name] = tensor.to(self.model.dtype) if tensor.is_floating_point() else tensor
        found = self.model(**inputs, logits_to_keep=torch.tensor(positions), use_cache=False)
        return found.logits[0].float().numpy()
