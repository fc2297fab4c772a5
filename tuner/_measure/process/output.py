"""A process's output, in bounded memory however much it prints."""

import re
from dataclasses import dataclass

# A log keeps the start, which shows how the program was set up, and more of the end, which shows why it failed.
_HEAD = 16 * 1024
_TAIL = 48 * 1024
# Output with no line break is scanned after this many bytes, so that memory stays bounded.
_LONGEST_LINE = 1 << 20
# The longest match that can span two scanned blocks.
_OVERLAP = 4096
# Characters kept beside a match: enough for the rest of a number and its unit.
_CONTEXT = 40
_MOST_LABELS = 64
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")


@dataclass(frozen=True)
class Found:
    """Group 1 of a match, and the text around it that the pattern did not ask for."""

    text: str
    before: str
    after: str


class Output:
    def __init__(self, metric: str | None = None) -> None:
        self.lines = 0
        self._size = 0
        self._head, self._tail = b"", b""
        self._pattern = re.compile(metric, re.MULTILINE) if metric else None
        self._unscanned, self._scanned = bytearray(), ""
        self._found: Found | None = None
        # The first word of each line that matched, the latest last.
        self.labels: dict[str, None] = {}

    def feed(self, data: bytes) -> None:
        self._size += len(data)
        self.lines += data.count(b"\n")
        room = _HEAD - len(self._head)
        self._head += data[:room]
        self._tail = (self._tail + data[room:][-_TAIL:])[-_TAIL:]
        if self._pattern:
            self._unscanned += data
            if len(self._unscanned) > _LONGEST_LINE:
                self._scan(self._unscanned.rfind(b"\n") + 1 or len(self._unscanned))

    def last_match(self) -> Found | None:
        self._scan(len(self._unscanned))
        return self._found

    def text(self) -> str:
        cut = self._size - len(self._head) - len(self._tail)
        gap = f"\n[... {cut} bytes left out ...]\n".encode() if cut else b""
        return (self._head + gap + self._tail).decode(errors="replace")

    def _scan(self, size: int) -> None:
        if not size or self._pattern is None:
            return
        fresh = (
            _COLOUR.sub("", self._unscanned[:size].decode(errors="replace")).replace("\r\n", "\n").replace("\r", "\n")
        )
        del self._unscanned[:size]
        # The overlap lets a match span two blocks. One that ends inside it was seen whole the last time.
        text, seen = self._scanned + fresh, len(self._scanned)
        last = None
        for match in self._pattern.finditer(text):
            if match[1] is not None and match.end() >= seen:
                last = match
                self._note_label(text[max(0, match.start(1) - _OVERLAP) : match.start(1)].rpartition("\n")[2])
        if last:
            self._found = _found_by(last)
        self._scanned = text[-_OVERLAP:]

    def _note_label(self, start_of_line: str) -> None:
        label = re.findall(r"[^\W\d_]+|$", start_of_line[:_CONTEXT])[0]
        self.labels.pop(label, None)
        self.labels[label] = None
        if len(self.labels) > _MOST_LABELS:
            del self.labels[next(iter(self.labels))]


def _found_by(match: re.Match[str]) -> Found:
    start, end = match.span(1)
    before, after = match.string[max(0, start - _CONTEXT) : start], match.string[end : end + _CONTEXT]
    # A comma or unit that the pattern spells out is the user's word. Digits that a greedy `.*` swallowed are not.
    if start > match.start() and not re.search(r"\d\.?\Z", before):
        before = ""
    if end < match.end() and not re.match(r"\.?\d|[eE][-+]\d", after):
        after = ""
    return Found(match[1], before, after)
