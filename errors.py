"""The exception that commands print without a traceback, and the sanitization of printed text."""

import re

# Control codes, line separators, direction overrides and lone surrogates.
UNSAFE_CHARACTER = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# In each pattern, the secret is what follows group 1. A password that is not percent-encoded may contain any character.
SECRET_PATTERNS = (
    re.compile(r"(://[^\s:/@]*:)(?!PASSWORD@)(?:(?!\d|PORT)[^@]{0,4096}+)?+\S{0,4096}(?=@)"),
    re.compile(r"(://)[^\s:/@]+(?=@)"),
    re.compile(r"([?&,;](?:\w*password|token)=)[^\s&]+", re.IGNORECASE),
)


def sanitize_line(text: str) -> str:
    """Return `text` as one printable line: control characters escaped and URL credentials redacted. Idempotent."""
    text = UNSAFE_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)
    for pattern in SECRET_PATTERNS:
        text = pattern.sub(r"\1***", text)
    return text


class UserError(Exception):
    """An error in the user's input or environment. The message names the cause and, where there is one, the remedy.

    Each argument is one line of the message. A newline inside an argument, as in a file name, is escaped.
    """

    def __str__(self) -> str:
        return "\n".join(sanitize_line(str(line)) for line in self.args)


def format_error(error: BaseException) -> str:
    """Return the sanitized message of any exception. Only that of a UserError can have several lines."""
    return str(error) if isinstance(error, UserError) else sanitize_line(str(error) or repr(error))
