"""The Penn Treebank rules (lower case, no punctuation), and the training tokenizer of format-1 corpora.

Stored corpora and models depend on this behaviour. `tokenizer` adds the jar's treatment of non-ASCII text for scoring.
"""

import unicodedata
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from itertools import chain

import regex

NAME = "duelcap-ptb-1"

UNSPACED = (
    r"[[\p{Han}\p{Hiragana}\p{Katakana}\p{Bopomofo}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}ー]"
    r"&&[\p{L}\p{Nl}]]"
)
UNSPACED_CHARACTER = regex.compile(rf"({UNSPACED}\p{{M}}*)", regex.V1)
_LETTER = r"[\p{L}\p{M}]"
_ALNUM = r"[\p{L}\p{M}\d]"
_WORD = rf"{_LETTER}{_ALNUM}*(?:[.!?]{_LETTER}{_ALNUM}*)*"
_COMPOUND_PART = rf"(?:[dDoOlL]['`]{_ALNUM})?{_ALNUM}+"
_COMPOUND = rf"{_COMPOUND_PART}(?:[-_‐‑]{_COMPOUND_PART})*"
_NUMERIC_COMPOUND = r"[A-Za-z\d][A-Za-z\d.,]*(?:-(?:(?:[A-Za-z]\.){2,}|[A-Za-z\d]+))+"
_SLASH_PART = r"[A-Za-z\d]+(?:-[A-Za-z]+){0,2}"
CLITIC = r"'(?i:[msd]|re|ve|ll)"
_ABBREVIATIONS = (
    "jan feb mar apr jun jul aug sep sept oct nov dec mon tue tues wed thu thurs fri ala ariz calif colo "
    "conn ct dak fla ga ind kan kans ky md mich minn mo mont neb nev okla penn tenn va vt wis wisc wyo "
    "inc co cos corp pty ltd plc bancorp dept bhd assn univ intl sys tel est ext sq ft jr sr bros ph.d "
    "ed.d blvd rd esq etc al seq bldg vs alex wm jos cie cf treas mr mrs ms dr drs prof profs sen sens "
    "rep reps atty attys lt col gen messrs gov govs adm rev maj sgt cpl pvt capt st ste ave pres lieut "
    "hon brig cmdr comdr pfc spc supt supts det mt mme mlle invt elec natl mfg mtg"
)
# These are also ordinary words, so they keep their full stop only when capitalized.
_CAPITALIZED = "Ark Az Del Ill La Mass Miss Ore Pa Tex Wash"
_SPECIAL_WORDS = frozenset(f"cannot gonna wanna gotta lemme gimme {_ABBREVIATIONS} {_CAPITALIZED}".lower().split())

# The longest match takes precedence, then the earliest rule. Where a rule has a group, only the group is the token.
RULES = (
    r"(?i)(can)not|(gon|wan)na|(got)ta|(lem|gim)me|('t)(?:is|was)",
    r"</?[A-Za-z][\w:.-]*/?>|&(?:amp|lt|gt|quot|apos|nbsp);",
    rf"({_WORD}){CLITIC}",
    r"([A-Za-z]*[A-MO-Za-mo-z])[nN]['`][tT]",
    _WORD,
    r"(?i:'n'|'n$|[ldj]'|(?:dunkin|somethin|ol)'|'em|'[2-9]0s|'till?|'cause)",
    r"(?i:cont'd\.?|nor'easter|c'mon|e'er|s'mores|ev'ry|li'l|nat'l|o'o)",
    r"[A-HJ-XZn]['`]\p{L}{2,}",
    r"\p{L}+[aeiouyAEIOUY]['`][aeiouA-Z]\p{L}*",
    r"([yY]')\p{L}",
    r"""https?://[^"<>|()]+[^"<>|.!?(){},-]""",
    r"""(?:www\.(?:[\w-]+\.)+[A-Za-z]{2,4}|(?:[a-z]+\.)+(?:com|net|org|edu))(?:/[^"<>|()]+[^"<>|.!?(){},-])?""",
    r"""[A-Za-z\d][^"<>|(){}@]*@(?:[^"<>|(){}.]+\.)*[^"<>|(){}.]+""",
    rf"@[A-Za-z_][A-Za-z_\d]*|#{_LETTER}+",
    rf"({CLITIC}|[nN]['`][tT])(?:[^A-Za-z]|$)",
    r"\d{1,2}[-/]\d{1,2}[-/]\d{2,4}",
    r"[-+]?(?:\d*(?:[.:,]\d+)+|\d+)",
    r"(?:\d{1,4}-)?\d{1,4}/\d{1,4}",
    r"(?i:-[lr][rsc]b-|c\+\+|[cf]#)|[A-Z]*\$",
    rf"(?:(?i:{'|'.join(map(regex.escape, _ABBREVIATIONS.split()))})|{_CAPITALIZED.replace(' ', '|')})\.",
    r"(?:[A-Za-z]\.)+",
    r"'\d\d$",
    rf"((?:{_WORD}|{_COMPOUND}|{_NUMERIC_COMPOUND})\.)[,;:]",
    rf"{_SLASH_PART}(?:/{_SLASH_PART}){{1,2}}",
    _COMPOUND,
    _NUMERIC_COMPOUND,
    r"[A-Z]+(?:[+&][A-Z]+)+",
    r"([<>]?[:;=][-o*']?[()DPdpO\\{@|\[\]])(?:[^A-Za-z]|$)",
    r"\.{3,}|-+|[?!]+|\*+|#+|@+|_+|<<|>>|''|.",
)
BRACKETS = {"(": "-lrb-", ")": "-rrb-", "[": "-lsb-", "]": "-rsb-", "{": "-lcb-", "}": "-rcb-"}
ENTITIES = {"&amp;": "&", "&lt;": "<", "&gt;": ">"}
_TOKEN_REPLACEMENTS = {
    **ENTITIES,
    **{"£": "#", "€": "$", "¤": "$", "¢": "cents"},
    **{"¼": "1/4", "½": "1/2", "¾": "3/4", "⅓": "1/3", "⅔": "2/3"},
}
_BRACKETS_BY_NAME = {name: bracket for bracket, name in BRACKETS.items()}
# Typographic apostrophes become ASCII. Soft hyphens and zero-width joiners are deleted without splitting a word.
_CHARACTER_NORMALIZATION = str.maketrans({"’": "'", "‘": "`", "\xad": None, "\u200c": None, "\u200d": None})
DROPPED_TOKEN = regex.compile(
    r"""[.?!,:;"`]|''?|-{1,4}|\.{3,}|&(?:quot|apos|nbsp);|[\p{C}\p{P}\U00010000-\U0010ffff--[!-~§¶•\p{L}\d]]""",
    regex.V1,
)
_NUMBER_ABBREVIATION = regex.compile(r"\b((?i:nos?|figs?|ca|art|pp|op|prop)\.)(?= ?\d)")
# The full stop of an initial is dropped at a sentence end. At the end of a caption the jar reads the next caption.
_LAST_INITIAL = regex.compile(
    r"(?<=(?:^|[\s(\"])[A-Za-z])\.(?=\s*$|\s+(?:An?|The|Then|There|They|Their|These|This|That|He|Her|Here|She"
    r"|It|We|You|In|At|As|If|But|So|Some|One|Many|More|Other|Our|Now|After|About|When|While|What)\s)"
)
_CONTEXT_DEPENDENT_STOP = regex.compile(r"\.(?: ?\d|(?<!\w\w\.))")  # a prefilter for the two patterns above
_MAX_TOKEN_LENGTH = 200  # keeps the rules' backtracking linear in the length of a caption


@cache
def _compile_rules(rules: tuple[str, ...]) -> list[regex.Pattern[str]]:
    return [regex.compile(rule) for rule in rules]


def scan_spans(piece: str, rules: tuple[str, ...]) -> Iterator[slice]:
    """Yield the consecutive spans of `piece` that `rules` match, punctuation included."""
    start, patterns = 0, _compile_rules(rules)
    while start < len(piece):
        matches = (pattern.match(piece, start, start + _MAX_TOKEN_LENGTH) for pattern in patterns)
        match = max(filter(None, matches), key=lambda match: match.end())
        end = match.end(match.lastindex or 0)
        yield slice(start, end)
        start = end


def escape_brackets(token: str) -> str:
    """Replace a bracket token, or the parentheses of an emoticon, with the Treebank names."""
    return BRACKETS.get(token) or token.replace("(", "-lrb-").replace(")", "-rrb-")


def unescape_brackets(token: str) -> str:
    return _BRACKETS_BY_NAME.get(token) or token.replace("-lrb-", "(").replace("-rrb-", ")")


def scan_tokens(chunk: str, rules: tuple[str, ...]) -> Iterator[str]:
    """Yield the lower-case tokens of `chunk` without punctuation. Each character of an unspaced script is a token."""
    for index, piece in enumerate(UNSPACED_CHARACTER.split(unicodedata.normalize("NFC", chunk))):
        for token in [piece] if index % 2 else (piece[span] for span in scan_spans(piece, rules)):
            if not DROPPED_TOKEN.fullmatch(token):
                yield _TOKEN_REPLACEMENTS.get(token) or escape_brackets(token.lower())


def match_plain_word(chunk: str) -> str | None:
    """Return the only token of `chunk` if it is an ASCII word that no rule affects (the fast path)."""
    word = chunk.lower().removesuffix(",").removesuffix(".")
    is_plain = chunk.isascii() and word.isalpha() and len(word) > 1 and word not in _SPECIAL_WORDS
    return word if is_plain and not chunk.endswith(".,") else None


@lru_cache(maxsize=1 << 17)
def _tokenize_chunk(chunk: str) -> tuple[str, ...]:
    """Return the tokens of a string without white space."""
    if word := match_plain_word(chunk):
        return (word,)
    return tuple(scan_tokens(chunk.translate(_CHARACTER_NORMALIZATION), RULES))


def split_chunks(text: str) -> list[str]:
    """Split `text` at white space, after resolving the full stops whose role depends on the next word."""
    if _CONTEXT_DEPENDENT_STOP.search(text):
        text = _LAST_INITIAL.sub("", text)
        text = _NUMBER_ABBREVIATION.sub(r"\1; ", text)  # "No. 5": a full stop before a semicolon is part of the token
    return text.split()


def tokenize(text: str) -> list[str]:
    """Return lower-case tokens without punctuation. Scripts written without spaces are split by character."""
    return list(chain.from_iterable(map(_tokenize_chunk, split_chunks(text))))


def is_unspaced(token: str) -> bool:
    """Return whether `token` is one character of a script written without spaces."""
    return not token.isascii() and UNSPACED_CHARACTER.fullmatch(token) is not None


def spell_token(token: str) -> str:
    """Return a spelling that tokenizes to `token`: "at&t" needs upper case, and "no." a trailing comma."""
    forms = (unescape_brackets(token), token.upper(), f"{token},")
    return next((form for form in forms if _tokenize_chunk(form) == (token,)), token)


def detokenize(tokens: Sequence[str]) -> str:
    """Return readable text that `tokenize` maps back to `tokens`."""
    chunks: list[str] = []
    chunk_tokens: list[str] = []  # the tokens of the last chunk
    previous = ""
    for token in tokens:
        spelling = spell_token(token)
        is_attached = (
            token in ("'s", "'m", "'d", "'re", "'ve", "'ll", "n't", "%", "-rrb-", "-rsb-", "-rcb-")
            or previous in ("$", "#", "y'", "'t", "-lrb-", "-lsb-", "-lcb-")
            or is_unspaced(token)
            or is_unspaced(previous)
        )
        if chunks and is_attached and _tokenize_chunk(chunks[-1] + spelling) == (*chunk_tokens, token):
            chunks[-1] += spelling
            chunk_tokens.append(token)
        else:
            chunks.append(spelling)
            chunk_tokens = [token]
        previous = token
    text = " ".join(chunks)
    return f"{text}." if _LAST_INITIAL.search(text) and text.endswith(".") else text
