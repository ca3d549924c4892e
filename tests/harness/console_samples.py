"""Compare the ```console blocks of a page with what their commands really print."""

import re

_BLOCK = re.compile(r'^```console\n\$ ([^\n]*)\n(.*?)^```', re.DOTALL | re.MULTILINE)


def of(page):
    """Return each command that the page shows, with its sample of output."""
    return dict(_BLOCK.findall(page.read_text(encoding='utf-8')))


def matches(sample, output):
    """Return whether the output is the sample. Line breaks do not count, and `...` in a sample stands for any text."""
    pieces = [re.escape(piece.strip()) for piece in ' '.join(sample.split()).split('...')]
    return re.fullmatch('.*'.join(pieces), ' '.join(output.split())) is not None
