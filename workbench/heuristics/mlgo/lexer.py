"""Tokenize a `.mlgo` file as Arm does, but tolerate common deviations from its syntax.

Each deviation is recorded as a `Departure` with its line, because Arm's loader would reject the file for it."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import NamedTuple

from workbench.heuristics.leaves import MAX_INT
from workbench.heuristics.text import quote_excerpt
from workbench.heuristics.tree import MAX_THRESHOLD
from workbench.support.errors import WorkbenchError
from workbench.support.formatting import format_names, format_suggestion

END = ""
_NUMBER = re.compile(r"[0-9]+(?:\.[0-9]*)?(?:[eE][-+]?[0-9]+)?|\.[0-9]*")
# Text runs to the next comma or bracket, spaces included.
_TOKEN = re.compile(rf"[,\s]*+({_NUMBER.pattern}|[\[\]]|[^,\[\]]*[^,\[\]\s]|$)")
_BOOLEAN_WORDS = {"false": 0, "true": 1}
# Substitutions applied before tokenizing: (pattern, replacement, departure message).
_NORMALIZATIONS = [
    (re.compile("\ufeff"), "", "The file has a byte-order mark."),
    (re.compile("[\x1a\u200b]"), "", "There is an invisible character."),
    (re.compile(r"[^\S \t\r\v\f]"), " ", "There is a space that is not ASCII."),
    (re.compile(r"(?<![^\s,\]>])(#|//).*"), "", "The format has no comments; this one is dropped."),
]
_NEEDS_NORMALIZATION = re.compile(r"[^\t\r -~]|#|//")
# How a line starts if it is a tag, a header field, a node or a table entry.
_RECORD_START = re.compile(
    r"[\s,]*+(?:</?he|gemm-version|ip-type|[bl][\s,]++[0-9]|[0-9]++[\s,]++[^,]++,[\s,]*+[0-9]++[\s,]++[fq])",
    re.IGNORECASE,
)


class Departure(NamedTuple):
    """A deviation from the syntax that this parser accepts and Arm's loader would reject."""

    line: int
    message: str

    def __str__(self) -> str:
        return f"line {self.line}: {self.message}"


class Lexer:
    """A cursor over the text. `line` is the line number of the last token read."""

    def __init__(self, text: str) -> None:
        self.line = 1
        self.departures: list[Departure] = []
        text = text.replace("\r\n", "\n")
        if "\r" in text and "\n" not in text:
            self.record_departure("Lines end in a carriage return alone.")
            text = text.replace("\r", "\n")
        self._lines = text.split("\n")
        self._next_line_index = 0
        self._pending: list[str] = []
        self._record_syntax = ""
        self._record_lines: list[int] = []

    @contextmanager
    def parse_record(self, syntax: str) -> Iterator[None]:
        """Delimit a record of the form `syntax`, whose first token has just been read or peeked."""
        self._record_syntax, self._record_lines = syntax, [self.line]
        yield
        self._record_lines = []

    def make_error(self, message: str, line: int | None = None) -> WorkbenchError:
        """An error at `line`, or else at the last token.

        A record may span lines, so a truncated one fails only within the next. The truncated line is reported."""
        for previous, following in pairwise(self._record_lines if line is None else ()):
            if _RECORD_START.match(self._lines[following - 1]):
                ending = self._lines[previous - 1].strip()[-30:]
                line = previous
                message = (
                    f"The line is truncated after {quote_excerpt(ending)}. Complete it: {self._record_syntax}"
                )
                break
        return WorkbenchError(f"line {line or self.line}: {message}")

    def make_token_error(self, token: str, expected: str, hint: str = "") -> WorkbenchError:
        if token == END:
            return self.make_error(f"Expected {expected}, but the file ends. It is empty or truncated.")
        return self.make_error(f"Expected {expected}, but found {quote_excerpt(token)}. {hint}".rstrip())

    def record_departure(self, message: str) -> None:
        self.departures.append(Departure(self.line, message))

    def read_token(self) -> str:
        """The next token, or END."""
        if self._pending:
            return self._pending.pop()
        last_token_line = self.line
        while self._next_line_index < len(self._lines):
            text = self._lines[self._next_line_index]
            self._next_line_index += 1
            if text.strip(" \t,"):
                self.line = self._next_line_index
                self._push_tokens(self._normalize_line(text) if _NEEDS_NORMALIZATION.search(text) else text)
            if self._pending:
                if self._record_lines:
                    self._record_lines.append(self.line)
                return self._pending.pop()
        self.line = last_token_line
        return END

    def match_line(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        """Consume the next line if it matches `pattern` and the current line has no tokens left."""
        if self._pending or self._next_line_index == len(self._lines):
            return None
        if match := pattern.fullmatch(self._lines[self._next_line_index]):
            self.line = self._next_line_index = self._next_line_index + 1
        return match

    def peek_on_line(self) -> str:
        """The next token if it is on this line, or END."""
        return self._pending[-1] if self._pending else END

    def peek_token(self) -> str:
        self._pending.append(self.read_token())
        return self._pending[-1]

    def read_keyword(
        self, keywords: Collection[str], description: str = "", ignore_case: bool = False
    ) -> str:
        token = self.read_token()
        if token in keywords:
            return token
        word, *trailing_words = token.split() or [END]
        if word.lower() not in keywords:
            expected = description or (
                format_names(keywords) if len(keywords) == 1 else f"one of {format_names(keywords)}"
            )
            hint = format_suggestion(token[:40].lower(), keywords) if description else ""
            raise self.make_token_error(token, expected, hint)
        if word not in keywords and not ignore_case:
            self.record_departure(f"{quote_excerpt(word)} must be in lower case.")
        if trailing_words:
            self.record_departure(f"A comma must follow {quote_excerpt(word)}.")
            self._push_tokens(",".join(trailing_words))
        return word.lower()

    def read_integer(self, description: str) -> int:
        token = self.read_token()
        if len(token) < 10 and token.isdigit() and token.isascii():
            return int(token)
        # Arm reads with C++ streams, which saturate.
        number = min(self._parse_number(token, description), MAX_INT)
        if number != int(number):
            raise self.make_token_error(token, description, "It must be an integer.")
        if not token.isdigit():
            self.record_departure(f"{quote_excerpt(token)} must be written {int(number)}.")
        return int(number)

    def read_flag(self, description: str) -> int:
        if (word := self.peek_token().lower()) in _BOOLEAN_WORDS:
            self.record_departure(
                f"{quote_excerpt(self.read_token())} must be written {_BOOLEAN_WORDS[word]}."
            )
            return _BOOLEAN_WORDS[word]
        return self.read_integer(description)

    def read_threshold(self) -> float:
        token = self.read_token()
        number = min(self._parse_number(token, "a threshold"), MAX_THRESHOLD)
        if not token.replace(".", "0").isdigit():
            self.record_departure(f"The threshold {quote_excerpt(token)} must have no sign or exponent.")
        elif "." not in token:
            self.record_departure(f"The threshold {quote_excerpt(token)} must have a decimal point.")
        return number

    def _parse_number(self, token: str, description: str) -> float:
        digits = token.removeprefix("+")
        if not _NUMBER.fullmatch(digits):
            hint = "The format has no negative numbers." if token.startswith("-") else "Write a number."
            raise self.make_token_error(token, description, hint)
        return float("0" + digits)  # a lone point reads as 0

    def _push_tokens(self, text: str) -> None:
        self._pending += filter(None, reversed(_TOKEN.findall(text)))

    def _normalize_line(self, text: str) -> str:
        for pattern, replacement, message in _NORMALIZATIONS:
            text, count = pattern.subn(replacement, text)
            if count:
                self.record_departure(message)
        return text
