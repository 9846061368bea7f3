"""Makes a tokenizer's files, and the settings of generation, of a GGUF file's metadata."""

import re
from typing import Any, NamedTuple

from gguf.constants import TokenType
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    normalizers,
    pre_tokenizers,
    processors,
)
from tokenizers.models import BPE

from rbln_cli.checkpoint.gguf.metadata import Metadata, Unsupported

SPACE = "\u2581"
_SUFFIX = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _by_letters(digits: str, letter: str = r"\p{L}") -> str:
    return rf"{_SUFFIX}|{_LEAD}[{letter}]+|{digits}| ?[^\s{letter}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(digits: str, suffix: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


class _ByteLevel(NamedTuple):
    splits: tuple[str, ...]  # the patterns of the pieces that no merge crosses, applied in turn
    ignores_merges: bool = False  # of a piece that is itself a token
    adds_bos: bool = False  # unless the file says
    uses_nfc: bool = False


_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
# By tokenizer.ggml.pre, which is all that a file says of how its text is split.
_BYTE_LEVEL = {
    **dict.fromkeys(("gpt-2", "granite-docling"), _ByteLevel((_GPT2,))),
    **dict.fromkeys(("smollm", "refact", "starcoder"), _ByteLevel((_DIGIT, _GPT2))),
    **dict.fromkeys(
        ("llama3", "llama-v3", "llama-bpe"), _ByteLevel((_by_letters(_DIGITS),), True, True)
    ),
    **dict.fromkeys(("dbrx", "smaug-bpe"), _ByteLevel((_by_letters(_DIGITS),))),
    **dict.fromkeys(
        ("qwen2", "deepseek-r1-qwen"), _ByteLevel((_by_letters(_DIGIT),), uses_nfc=True)
    ),
    "qwen35": _ByteLevel((_by_letters(_DIGIT, r"\p{L}\p{M}"),), uses_nfc=True),
    "tekken": _ByteLevel((_by_case(_DIGIT),), True, True),
    "gpt-4o": _ByteLevel((_by_case(_DIGITS, f"{_SUFFIX}?"),)),
}
_NAMED = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
# A file names one token that ends a reply, and llama.cpp knows the others by their spelling.
_END_TOKENS = (
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "</s>"),
    *("<|end|>", "<|return|>", "<|call|>", "<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>"),
)
# llama.cpp's converter makes these ordinary, so that its own parser sees them.
_GEMMA4_CONTROLS = {
    *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>"),
    *("<|tool_response>", "<tool_response|>", '<|"|>'),
}
# Keys that change no id: other named tokens, and what only decoding or another tokenizer reads.
_HARMLESS = re.compile(
    r".*_token_id|token_type_count|add_sep_token|clean_spaces|precompiled_charsmap"
)
_READ_LATER = ("scores", "merges", "add_bos_token", "add_eos_token", "add_space_prefix")
_WHOLE_TYPES = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)


class Vocabulary:
    """Making one is quick, and raises ValueError for a tokenizer that we cannot build."""

    def __init__(self, metadata: dict[str, Any]) -> None:
        self._metadata, self._keys = metadata, Metadata(metadata, "tokenizer.ggml.")
        get = self._keys.get
        self._model, self._is_gemma = get("model", str), "gemma" in metadata["general.architecture"]
        if self._model not in ("gpt2", "llama", "gemma4"):
            raise Unsupported(f"the tokenizer {self._model!r:.40}")
        if self._model == "gpt2" and (pre := get("pre", str, None)) not in _BYTE_LEVEL:
            raise Unsupported(f"the pre-tokenizer {pre!r:.40}")
        self._byte_level = _BYTE_LEVEL[get("pre", str)] if self._model == "gpt2" else None
        self._keys.expect("remove_extra_whitespaces", False)
        self.tokens: list[str] = get("tokens", list[str])
        self._types: list[int] = get("token_type", list[int])
        if len(self._types) != len(self.tokens):
            raise ValueError("it does not give each token a type")
        if self._model == "gemma4":
            pairs = zip(self.tokens, self._types, strict=True)
            self._types = [
                TokenType.CONTROL if t in _GEMMA4_CONTROLS else kind for t, kind in pairs
            ]
        if get("eos_token_id", int, None) is not None and self.id("eos") is None:
            raise ValueError("its eos_token_id is past its vocabulary")
        if self._byte_level and get("normalizer.nfc", bool, False):
            self._byte_level = self._byte_level._replace(uses_nfc=True)
        self._suppressed = get("suppress_tokens", list[int], [])
        self._keys.check_all_read(
            lambda key: key in ("pre", *_READ_LATER) or bool(_HARMLESS.fullmatch(key))
        )
        self._sampling = Metadata(metadata, "general.sampling.")
        for key in ("mirostat", "xtc_probability"):
            self._sampling.expect(key, 0)

    def id(self, name: str) -> int | None:
        id = self._keys.get(f"{name}_token_id", int, None)
        if id in (None, -1, 2**32 - 1):  # converters have written either for none
            return None
        if id not in range(len(self.tokens)):
            raise ValueError(f"its {name}_token_id is {id}, and it has {len(self.tokens):,} tokens")
        return id

    def _token(self, name: str) -> str | None:
        return None if (id := self.id(name)) is None else self.tokens[id]

    def _whole_tokens(self) -> list[tuple[int, str, int]]:
        """Those that are found in a text before it is split, with their ids and types."""
        tokens = zip(range(len(self.tokens)), self.tokens, self._types, strict=True)
        return [(id, text, kind) for id, text, kind in tokens if kind in _WHOLE_TYPES and text]

    def generation_config(self) -> dict[str, Any]:
        ends = {text: id for id, text, _ in self._whole_tokens() if text in _END_TOKENS}
        if "<|return|>" in ends:  # in gpt-oss, the other ends one message of a reply
            ends.pop("<|end|>", None)
        ids = dict.fromkeys([self.id("eos"), self.id("eot"), self.id("eom"), *ends.values()])
        keys = self._sampling
        sampling = keys.present(float, temperature="temp", top_p="top_p", min_p="min_p")
        sampling |= keys.present(int, top_k="top_k")
        found = sampling | keys.present(float, repetition_penalty="penalty_repeat")
        found = {key: round(value, 6) for key, value in found.items()}  # they were float32
        if self._suppressed:
            found["suppress_tokens"] = self._suppressed
        end_ids = [id for id in ids if id is not None]
        return found | {"do_sample": bool(sampling), "eos_token_id": end_ids or None}

    def tokenizer_config(self) -> dict[str, Any]:
        named = {key: token for key, name in _NAMED.items() if (token := self._token(name))}
        keys = Metadata(self._metadata, "tokenizer.")
        templates = keys.present(str, default="chat_template", tool_use="chat_template.tool_use")
        listed = [{"name": name, "template": text} for name, text in templates.items()]
        template = {"chat_template": listed} if listed else {}
        return {"tokenizer_class": "PreTrainedTokenizerFast", **named, **template}

    def tokenizer_json(self) -> str:
        """The tokenizers library raises Exception itself for merges that do not fit."""
        whole = self._whole_tokens()
        if self._byte_level:
            tokenizer = self._byte_level_tokenizer(self._byte_level)
        else:  # runs of spaces are found by merges
            tokenizer = self._sentencepiece_tokenizer()
            whole = [token for token in whole if token[1].strip(f" {SPACE}")]
        is_phi3 = self._metadata["general.architecture"] == "phi3" and not self._byte_level
        for special in (True, False):
            texts = [text for _, text, kind in whole if (kind != TokenType.USER_DEFINED) == special]
            tokenizer.add_tokens(
                [
                    AddedToken(
                        text,
                        special=special,
                        normalized=False,
                        rstrip=is_phi3 and text not in ("<unk>", "<s>", "<|endoftext|>"),
                    )
                    for text in texts
                ]
            )
        tokenizer.post_processor = self._post_processor()
        return tokenizer.to_str()

    def _post_processor(self) -> processors.TemplateProcessing:
        adds_bos = self._byte_level.adds_bos if self._byte_level else True
        parts, special = ["$A"], []
        for name, default, place in (("bos", adds_bos, 0), ("eos", False, 2)):
            is_forced = (name, self._model) == ("bos", "gemma4")  # as in llama.cpp
            is_added = self._keys.get(f"add_{name}_token", bool, default) or is_forced
            if is_added and (token := self._token(name)):
                parts.insert(place, name)
                special.append({"id": name, "ids": [self.id(name)], "tokens": [token]})
        return processors.TemplateProcessing(parts, None, special)

    def _merges(self) -> list[tuple[str, str]]:
        pairs = (merge.split(" ") for merge in self._keys.get("merges", list[str]))
        return [(first, second) for first, second in pairs]

    def _byte_level_tokenizer(self, kind: _ByteLevel) -> Tokenizer:
        vocab = {token: id for id, token in enumerate(self.tokens)}
        tokenizer = Tokenizer(BPE(vocab, self._merges(), ignore_merges=kind.ignores_merges))
        if kind.uses_nfc:
            tokenizer.normalizer = normalizers.NFC()
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in kind.splits]
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, as_bytes])
        tokenizer.decoder = decoders.ByteLevel()
        return tokenizer

    def _sentencepiece_tokenizer(self) -> Tokenizer:
        """The converter spells Gemma's runs of spaces with real ones."""
        pieces = (token if token.strip(" ") else SPACE * len(token) for token in self.tokens)
        vocab = {piece: id for id, piece in enumerate(pieces)}
        merges = self._merges() if self._model == "gemma4" else self._implied_merges(vocab)
        model = BPE(
            vocab, merges, unk_token=self._token("unknown"), fuse_unk=True, byte_fallback=True
        )
        steps: list[normalizers.Normalizer] = [normalizers.Replace(" ", SPACE)]
        undo = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        if self._keys.get("add_space_prefix", bool, self._model == "llama"):
            steps.insert(0, normalizers.Prepend(SPACE))
            undo.append(decoders.Strip(" ", 1, 0))
        tokenizer = Tokenizer(model)
        tokenizer.normalizer = normalizers.Sequence(steps)
        tokenizer.decoder = decoders.Sequence(undo)
        return tokenizer

    def _implied_merges(self, vocab: dict[str, int]) -> list[tuple[str, str]]:
        """SentencePiece joins the two neighbours that make the piece with the best score. Gemma's
        pieces are in that order, and its added ones have no true score."""
        scores = self._keys.get("scores", list[float])
        made = (TokenType.NORMAL, TokenType.USER_DEFINED)
        pieces = [piece for piece, id in vocab.items() if self._types[id] in made]
        pieces.sort(
            key=lambda piece: (0 if self._is_gemma else -scores[vocab[piece]], vocab[piece])
        )
        halves = (
            (piece[:cut], piece[cut:]) for piece in pieces for cut in range(1, min(len(piece), 256))
        )
        return [(first, second) for first, second in halves if first in vocab and second in vocab]
