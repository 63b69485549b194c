"""The training tokenizers, by the name that a corpus or a saved model stores. A name's behaviour never changes."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from ..errors import UserError
from ..metrics import ptb, spelling


@dataclass(frozen=True)
class Tokenizer:
    name: str
    tokenize: Callable[[str], list[str]]
    detokenize: Callable[[Sequence[str]], str]


PTB_TOKENIZER = Tokenizer(ptb.NAME, ptb.tokenize, ptb.detokenize)
SPELLING_TOKENIZER = Tokenizer("duelcap-spelling-1", spelling.tokenize, spelling.detokenize)
TURKIC_TOKENIZER = Tokenizer("duelcap-spelling-turkic-1", partial(spelling.tokenize, turkic=True), spelling.detokenize)
_TOKENIZERS = {tokenizer.name: tokenizer for tokenizer in (PTB_TOKENIZER, SPELLING_TOKENIZER, TURKIC_TOKENIZER)}


def get_tokenizer(name: str) -> Tokenizer:
    """Return the tokenizer stored as `name`."""
    if not isinstance(name, str) or name not in _TOKENIZERS:
        raise UserError(
            f"The tokenizer {name!r} is unknown; this version has {', '.join(_TOKENIZERS)}. Upgrade duelcap."
        )
    return _TOKENIZERS[name]


def select_tokenizer(training_captions: Iterable[str]) -> Tokenizer:
    """Return the tokenizer for a new corpus."""
    return TURKIC_TOKENIZER if spelling.is_turkic(training_captions) else SPELLING_TOKENIZER
