"""Reading text, and tokenizing it, a block at a time."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from gputensor.cli.errors import CommandError

Encode = Callable[[str], Sequence[int]]

_BLOCK = 1 << 18  # characters
_REACH = 256  # how many characters away text is taken to be able to change a token
_CUTS_TRIED = 64
_TOKENS_COMPARED = 4


def python_text() -> Iterator[str]:
    """The language reference that ships with Python, each paragraph once.

    Its topics overlap, and a repeated paragraph could be both trained on and held out.
    """
    from pydoc_data.topics import topics

    paragraphs = (text.strip("\n") for topic in topics.values() for text in topic.split("\n\n"))
    yield "\n\n".join(dict.fromkeys(filter(None, paragraphs)))


def file_text(path: Path) -> Iterator[str]:
    """A file in blocks, without its byte-order mark and with every line end as a line feed."""
    blank = True
    try:
        with path.open(encoding="utf-8-sig") as file:
            while block := file.read(_BLOCK):
                blank = blank and block.isspace()
                yield block
    except UnicodeDecodeError as error:
        raise CommandError(
            f"{path} is not UTF-8 text (it has the byte 0x{error.object[error.start]:02x} where "
            "UTF-8 allows none); convert it with `iconv -f ITS_ENCODING -t UTF-8`"
        ) from None
    if blank:
        raise CommandError(f"{path} is empty")


def tokenize(blocks: Iterable[str], encode: Encode) -> Iterator[Sequence[int]]:
    """The tokens that the whole text would give, in pieces.

    Each piece is encoded behind the end of the one before, whose tokens are then dropped. So a
    tokenizer that treats the start of a text specially does so only once.
    """
    text, done = "", 0
    for block in blocks:
        text += block
        if found := _find_cut(text, encode):
            cut, tokens = found
            yield tokens[done:]
            text = text[cut - _REACH :]
            done = len(encode(text[:_REACH]))
    yield encode(text)[done:]


def _find_cut(text: str, encode: Encode) -> tuple[int, Sequence[int]] | None:
    """A place near the end that no token spans, and the tokens before it."""
    last = len(text) - _REACH
    for cut in range(last, max(last - _CUTS_TRIED, 2 * _REACH), -1):
        before = encode(text[cut - _REACH : cut])
        if encode(text[cut - _REACH :])[: len(before)] == before:
            tokens = encode(text[:cut])
            # In a long run of digits or of one letter, tokens depend on where the run began.
            if tokens[-_TOKENS_COMPARED:] == before[-_TOKENS_COMPARED:]:
                return cut, tokens
    return None
