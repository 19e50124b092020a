"""Text as token numbers. No vocabulary is learnt from the records, so none can leak."""

import re
import unicodedata
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from veilfed.errors import VeilfedError
from veilfed.plan.task import Column

_BREAKS = bytes(byte if byte > 127 or chr(byte).isalnum() else 32 for byte in range(256))
_WIDE_PUNCTUATION = re.compile("[\u0080-\u00bf\u2000-\u206f\u3000-\u303f]")
# These scripts put no spaces between words, so each character counts as one.
_UNSPACED = re.compile("([\u3040-\u30ff\u3400-\u9fff])")
_TOKENIZED_AT_ONCE = 1024


def words(text: str) -> list[bytes]:
    """Lower-case runs of letters and digits, in UTF-8. Apostrophes are dropped."""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).replace("\u2019", "")
        text = _UNSPACED.sub(r" \1 ", _WIDE_PUNCTUATION.sub(" ", text))
    return text.casefold().encode().translate(_BREAKS, b"'").split()


def hash_words(texts: Sequence[str], column: Column) -> np.ndarray:
    """Each text's first words as numbers from 1 to `buckets` - 1, padded with 0."""
    tokens = np.zeros((len(texts), column.length), dtype=np.int32)
    for row, text in zip(tokens, texts, strict=True):
        hashes = np.fromiter(map(zlib.crc32, words(text)[: column.length]), dtype=np.int64)
        row[: len(hashes)] = hashes % (column.buckets - 1) + 1
    return tokens


def tokenize(texts: Sequence[str], column: Column, folder: Path) -> dict[str, np.ndarray]:
    """Encode with a public Hugging Face tokenizer: a folder beside the plan, or a hub name."""
    try:
        from transformers import AutoTokenizer
    except ImportError:
        raise VeilfedError(
            "A column with a tokenizer needs transformers: pip install 'veilfed[lora]'."
        ) from None
    name = str(column.tokenizer)
    try:
        source = str(folder / name) if (folder / name).is_dir() else name
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise VeilfedError(
            f"The tokenizer {name!r} cannot be loaded: {str(error).strip().splitlines()[0]} "
            "Give a public model's name, or a folder beside the plan with its tokenizer files."
        ) from None
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    shape = (len(texts), column.length)
    encoded = {name: np.empty(shape, dtype=np.int64) for name in ("input_ids", "attention_mask")}
    for start in range(0, len(texts), _TOKENIZED_AT_ONCE):
        part = tokenizer(
            list(texts[start : start + _TOKENIZED_AT_ONCE]),
            padding="max_length",
            truncation=True,
            max_length=column.length,
            return_attention_mask=True,
        )
        for key, array in encoded.items():
            array[start : start + _TOKENIZED_AT_ONCE] = part[key]
    return encoded
