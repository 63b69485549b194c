"""The scoring tokenizer: the tokens of pycocoevalcap's Penn Treebank jar, without Java."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import chain

import regex

from . import ptb, spelling

TOKENIZER_NAME = "duelcap-ptb-2"

# The jar accepts a typographic apostrophe in every rule but those with these literals, and leaves it in the token.
_ASCII_APOSTROPHE_LITERALS = ("('t)", "c'mon", "[:;=]", "|''|")
_RULES = (
    *(
        rule
        if any(literal in rule for literal in _ASCII_APOSTROPHE_LITERALS)
        else regex.sub(r"(\['`\])|'", lambda match: "['`’‘]" if match[1] else "['’]", rule)
        for rule in ptb.RULES
    ),
    r"(?i:c['’]est|’(?:[msd]|re|ve|ll)|’n)",
    r"[-+]?\d*(?:[.:,٫٬]\d+)+",
)
_CLITICS = {
    clitic: clitic.replace("’", "'").replace("‘", "`")
    for clitic in ("’m", "’s", "’d", "’re", "’ve", "’ll", "n’t", "n‘t")
}
# Symbols and format characters that the jar does not support, such as "₹" and the zero-width joiners, end a token.
_SEPARATOR = regex.compile(
    r"[[\p{S}\p{No}\p{Nl}\p{Cf}\p{Me}\ufe00-\ufe0f]--[\x00-\u03f6\u0606-\u060b\u06dd-\u07f6\u0e3f\u1fbd\u2044"
    r"\u2070-\u20a0\u20a4\u20ac\u2100-\u214f\u2153-\u215e\u2190-\u2bff\u3007\u3012\uff04-\uffe1\uffe5\uffe6]]",
    regex.V1,
)


@lru_cache(maxsize=1 << 17)
def _tokenize_chunk(chunk: str) -> tuple[str, ...]:
    if word := ptb.match_plain_word(chunk):
        return (word,)
    pieces = _SEPARATOR.split(chunk.replace("\xad", ""))
    return tuple(_CLITICS.get(token, token) for piece in pieces for token in ptb.scan_tokens(piece, _RULES))


class Tokens(list[str]):
    """Penn Treebank tokens and their source `text`. The tokens alone are lossy: "€" and "$" are both "$"."""

    __slots__ = ("text",)
    text: str


def tokenize(text: str) -> Tokens:
    """Return the tokens that `text` is scored by: lower case, no punctuation, unspaced scripts by character."""
    tokens = Tokens(chain.from_iterable(map(_tokenize_chunk, ptb.split_chunks(text))))
    tokens.text = text
    return tokens


def detokenize(tokens: Sequence[str]) -> str:
    """Return readable text. An unmodified result of `tokenize` keeps the symbols and spelling of its source."""
    if isinstance(tokens, Tokens) and tokens == tokenize(tokens.text):
        return spelling.detokenize(spelling.tokenize(tokens.text))
    return ptb.detokenize(tokens)
