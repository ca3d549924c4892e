"""Compare the ```console blocks of a page with what their commands really print."""

import re

_BLOCK = re.compile(r'^```console\n\$ ([^\n]*)\n(.*?)^```', re.DOTALL | re.MULTILINE)
# Only three dots after a space. The memory bars of `plan` have long runs of dots, which are ordinary text.
_ELLIPSIS = re.compile(r'(?<= )\.{3}(?!\.)')


def of(page):
    """Return each command that the page shows, with its sample of output."""
    return dict(_BLOCK.findall(page.read_text(encoding='utf-8')))


def matches(sample, output):
    """Return whether the output is the sample. Line breaks do not count, and the word `...` stands for any text."""
    pieces = _ELLIPSIS.split(' '.join(sample.split()))
    pattern = '.*'.join(re.escape(piece.strip()) for piece in pieces)
    return re.fullmatch(pattern, ' '.join(output.split())) is not None
