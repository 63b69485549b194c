"""Training tokens: Penn Treebank tokens for plain English, with symbols and spelling preserved in any language.

`detokenize(tokenize(text))` is `text` in lower case without sentence punctuation. Stored corpora and models depend on
these rules, so a change in behaviour needs a new tokenizer name.
"""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain

import regex

from . import ptb

# A token starts or ends with a marker where the source differs from the default spacing: "12€" is "12", "￭€".
JOIN_MARKER, SPACE_MARKER = "￭", "▁"

_APOSTROPHES = "'’‘´"
_TO_ASCII_APOSTROPHE = str.maketrans(dict.fromkeys(_APOSTROPHES, "'"))
# Zero-width joiners and the Mongolian vowel separator are part of a word's spelling.
_ALNUM = r"[\p{L}\p{M}\d][\p{L}\p{M}\d\u200c\u200d\u180e]*+"
# Between two parts of a word: "l'eau", "col·legi", "10–15", "EU:n", Hebrew and Armenian marks, Arabic separators.
_CONNECTOR = r"""(?:'?[-‐‑]'?|['`_/–·׳״־՚՛՜՞֊٫٬]|:(?=\p{Ll})|(?<=\p{Hebrew})"(?=\p{Hebrew}))"""
_WORD = rf"'?{_ALNUM}(?:{_CONNECTOR}{_ALNUM})*"
_RULES = (*ptb.RULES, rf"({_WORD}){ptb.CLITIC}(?![\w'])", rf"{_WORD}['׳]?", r'(?<=\d)"', r"(?=[^\p{P}\p{C}]|[#*])\X")
_PUNCTUATION = regex.compile(
    r"[\p{Terminal_Punctuation}\p{Quotation_Mark}\p{Pd}\p{Ps}\p{Pe}\p{Pi}\p{Pf}\p{Cc}\p{Cf}\p{Cs}¿¡…‥·՝--[〜〰]]",
    regex.V1,
)
# Soft hyphens, directional marks, the markers, and a non-joiner that has no effect because it ends a word.
_IGNORED = regex.compile(
    rf"[\xad\u2060\ufeff\p{{Bidi_Control}}{JOIN_MARKER}{SPACE_MARKER}]|(?<=\p{{L}})\u200c++(?![\p{{L}}\p{{M}}\d])"
)
_DOTTED_I = regex.compile("İ|i\u0307")

# An apostrophe before one of these is an elision, not an opening quote: "'t huis", "rock 'n' roll", "the '90s".
_ELISION = r"(?i:[dkmnrst]|em|ll|ns|re|ve|till?|tis|twas|cause|\d\ds?)\b"
_QUOTED = regex.compile(
    rf"""(?<![^\s(\["“:,\p{{Han}}])['’‘‚`](?!{_ELISION})(?=\S)(.{{1,200}}?)(?<=\S)['’‘](?![^\W{ptb.UNSPACED}])"""
    r"""|(?<!\d)["“„](.{0,200}?)["”“]""",
    regex.V1 | regex.DOTALL,
)
# Dutch "'s avonds" is a word of its own, whereas "man 's" is pre-tokenized English.
_DUTCH_GENITIVE = r"(?:\w{0,10}(?:avonds|ochtends|morgens|middags|nachts|daags)|winters|zomers|werelds)\b"
_CURRENCY_SIGNS = "$¢-¥\u058f\u060b৲৳৻૱௹฿៛\u20a0-\u20cf\ufdfc﹩＄￠￡￥￦"
_CLITIC = rf"(?:[{_APOSTROPHES}](?:[md]|s(?! {_DUTCH_GENITIVE})|re|ve|ll)|n[{_APOSTROPHES}]t)(?![^ {JOIN_MARKER}])"
_TOKEN_START = f"(?<![^ {JOIN_MARKER}])"
# The gaps where either spacing is common, so that both have to be representable: "€3" and "€ 3", "5%" and "5 %".
_SYMBOL_GAP = regex.compile(
    rf"(?<=[{_CURRENCY_SIGNS}]){JOIN_MARKER}? (?=\d)|(?<=\d) (?P<right>{JOIN_MARKER}?)(?=%)", regex.V1
)
# The spaces between tokens that `detokenize` removes without a marker.
_DEFAULT_GAP = regex.compile(
    rf" (?:(?<={_TOKEN_START}[(\[{{] |{ptb.UNSPACED}\p{{M}}* )|(?={_CLITIC}|[)\]}}]|{ptb.UNSPACED})"
    rf"|(?<=[{_CURRENCY_SIGNS}] |{_TOKEN_START}# )(?=\d)|(?<=\d )(?=%))",
    regex.V1,
)
# The markers, and the comma of "no., 5": before a number the abbreviation keeps its full stop without one.
_MARKER = re.compile(rf" ?{JOIN_MARKER} ?|{SPACE_MARKER}|(?<=\.),(?= \d)")
# The Penn Treebank rules read "AT&T", "US$" and "=D" as one token only in upper case.
_UPPER_CASE_TOKEN = re.compile(
    rf"{JOIN_MARKER}?(?:[a-z]+(?:[+&][a-z]+)+|[a-z]+\$|[<>]?[:;=][-*']?o)[{JOIN_MARKER}{SPACE_MARKER}]?"
)
# A prefilter for `_QUOTED` and `_SYMBOL_GAP`.
_QUOTES = "'’‘‚`\"“”„"
_CONTEXT_CHARACTER = re.compile(f"[{_QUOTES}%{_CURRENCY_SIGNS}]")

_TURKIC_LETTER = re.compile("[ıİğĞşŞəƏ]")
# A Turkic letter outside a proper noun, which a caption in another language may contain too.
_TURKIC_WORD = regex.compile(r"\b(?:[\p{Ll}I]\p{L}{0,40})?[ığ]|\p{Lu}[İĞ]|I[şŞ]")
_DOTLESS_CAPITAL_I = regex.compile(r"I(?!\p{M})")


def is_turkic(captions: Iterable[str]) -> bool:
    """Return whether most `captions` are in an alphabet that lower-cases "I" to "ı", as Turkish and Azerbaijani do."""
    letters = [set(_TURKIC_LETTER.findall(unicodedata.normalize("NFC", caption))) for caption in captions]
    return 2 * sum(map(bool, letters)) > len(letters) and any(matches & {"ı", "İ"} for matches in letters)


def _scan_chunk(chunk: str) -> Iterator[str | None]:
    """Yield the tokens of `chunk` in their original case, and None for each punctuation mark between them."""
    previous = None
    for index, piece in enumerate(ptb.UNSPACED_CHARACTER.split(chunk)):
        spans = [slice(None)] if index % 2 else ptb.scan_spans(piece.translate(_TO_ASCII_APOSTROPHE), _RULES)
        for span in spans:
            token = piece[span]
            # A hyphen ("5€-Schein", "Obst- und"), an inch mark or a joiner that continues the previous token.
            is_suffix = previous and (token in "-\u200c\u200d" or (token == '"' and previous[-1].isdigit()))
            is_punctuation = (ptb.DROPPED_TOKEN if token.isascii() else _PUNCTUATION).fullmatch(token)
            previous = token if is_suffix or not is_punctuation else None
            yield previous


def _normalize_token(token: str) -> str:
    if not any(map(str.isalpha, token)):  # Lower-casing changes some symbols, such as "Ⓜ".
        return ptb.escape_brackets(token)
    return ptb.ENTITIES.get(token) or ptb.escape_brackets(_DOTTED_I.sub("i", token).lower())


@lru_cache(maxsize=1 << 17)
def _tokenize_chunk(chunk: str) -> tuple[str, ...]:
    """Return the tokens of a string without white space. A join marker is attached to a symbol, not a word."""
    if word := ptb.match_plain_word(chunk):
        return (word,)
    tokens: list[str] = []
    previous = None
    for source in _scan_chunk(unicodedata.normalize("NFC", _IGNORED.sub("", chunk))):
        if source:
            token = _normalize_token(source)
            pair = f"{previous} {source.lower()}"
            # `tokenize` removes the marker of a symbol gap, which it must distinguish from a space in the source.
            if previous and (_SYMBOL_GAP.search(pair) or not _DEFAULT_GAP.search(pair)):
                if source[0].isalnum() and not previous[-1].isalnum():
                    tokens[-1] += JOIN_MARKER
                else:
                    token = JOIN_MARKER + token
            tokens.append(token)
        previous = source
    return tuple(tokens)


def _mark_symbol_gap(match: regex.Match[str]) -> str:
    if JOIN_MARKER in match[0]:
        return " "
    return f"{SPACE_MARKER} " if match["right"] is None else f" {SPACE_MARKER}"


def tokenize(text: str, turkic: bool = False) -> list[str]:
    """Return the lower-case tokens of `text`. With `turkic`, or if `text` is evidently Turkic, "I" becomes "ı"."""
    if "I" in text and (turkic or (not text.isascii() and _TURKIC_WORD.search(unicodedata.normalize("NFC", text)))):
        text = _DOTLESS_CAPITAL_I.sub("ı", text)
    symbols = _CONTEXT_CHARACTER.findall(text)
    if len(symbols) > 1:
        text = _QUOTED.sub(r" \1\2 ", text)
    tokens = chain.from_iterable(map(_tokenize_chunk, ptb.split_chunks(text)))
    if symbols and "".join(symbols).strip(_QUOTES):
        return _SYMBOL_GAP.sub(_mark_symbol_gap, " ".join(tokens)).split()
    return list(tokens)


@lru_cache(maxsize=1 << 17)
def _spell_token(token: str) -> str:
    if _UPPER_CASE_TOKEN.fullmatch(token):
        return token.upper()
    if token.endswith("."):
        return ptb.spell_token(token)
    name = token.strip(JOIN_MARKER)
    return token.replace(name, ptb.unescape_brackets(name))


def detokenize(tokens: Sequence[str]) -> str:
    """Return the text of `tokens`, which may be in any order."""
    return _MARKER.sub("", _DEFAULT_GAP.sub("", " ".join(map(_spell_token, tokens))))
