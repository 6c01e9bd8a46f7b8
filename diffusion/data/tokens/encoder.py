"""Tokenizing one task of chunks. This is the slow part of preparing text, so it runs on every core."""

import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from diffusion.core.errors import UserError
from diffusion.data.holdout import content_hash
from diffusion.data.names import NO_NUMBER, Name
from diffusion.data.tokens.pieces import Piece
from diffusion.data.tokens.readers import Chunk, Record, TextReader
from diffusion.data.tokens.tokenizer import Tokenizer, UnknownCharacter

MAX_VOCAB = 2**22
TASK = 2**19  # about so many characters


def token_dtype(vocab_size: int | None) -> str:
    return np.min_scalar_type((vocab_size or MAX_VOCAB) - 1).name


def _size(chunk: Chunk) -> int:
    if isinstance(chunk, Record):
        values = chunk.content.values() if isinstance(chunk.content, dict) else ()
        return 20 + sum(
            len(one) if isinstance(one, str) else 100 * len(one) if isinstance(one, list) else 1 for one in values
        )
    return len(chunk.ids) if isinstance(chunk, Piece) and chunk.ids is not None else len(chunk.text)


def in_tasks(chunks: Iterable[Chunk]) -> Iterator[list[Chunk]]:
    task, size = [], 0
    for chunk in chunks:
        task.append(chunk)
        size += _size(chunk) + 1
        if size >= TASK:
            yield task
            task, size = [], 0
    if task:
        yield task


@dataclass
class Block:
    """A task's tokens."""

    tokens: NDArray
    is_lossless: bool  # whether the tokens give the text back
    counts: Counter[str]  # of what was dropped or cut
    lost: Counter[str]  # characters that the tokenizer drops, or has no token for
    size: int = 0  # packed: the text's, in bytes
    leading: int = 0  # packed: how many documents begin before its first token
    rows: NDArray = field(default_factory=lambda: np.empty((0, 3), np.int64))  # lines: length, unscored tokens, bytes
    hashes: list[int] = field(default_factory=list)
    names: list[Name] = field(default_factory=list)
    checksum: int = 0  # of the text, which no tokenizer changes
    scored: NDArray | None = None  # lines of a chat: a flag for each token


@dataclass(frozen=True)
class LineLimit:
    tokens: int
    truncate: bool
    frame: tuple[int, int] | None
    leaves_room: bool  # for an end token


@dataclass(frozen=True)
class Encoder:
    reader: TextReader
    replacements: list[tuple[str, str]]
    tokenizer: Tokenizer | None = None
    vocab_size: int | None = None
    limit: LineLimit | None = None  # None packs the documents

    def pieces(self, task: list[Chunk]) -> tuple[list[Piece], int]:
        """And the number of records that had nothing to score."""
        found = [self.reader.pieces(chunk) for chunk in task]
        pieces = [piece for some, _ in found for piece in some]
        for old, new in self.replacements:
            pieces = [
                one._replace(
                    text=one.text.replace(old, new),
                    before=tuple((text.replace(old, new), flag) for text, flag in one.before),
                )
                for one in pieces
            ]
        return pieces, sum(empty for _, empty in found)

    def alphabet(self, task: list[Chunk]) -> tuple[str, int]:
        """Its characters, and how many documents begin in it."""
        pieces, _ = self.pieces(task)
        text = "".join(text for piece in pieces for text, _ in piece.parts)
        return "".join(set(text)), sum(piece.starts_document for piece in pieces)

    def __call__(self, task: list[Chunk]) -> Block:
        pieces, empty = self.pieces(task)
        block = Block(np.empty(0), True, Counter(empty=empty), Counter())
        block.checksum = sum(zlib.crc32(text.encode()) for piece in pieces for text, _ in piece.parts)
        parts, sizes = self._encoded(pieces, block)
        tokens = (
            self._packed(pieces, parts, sizes, block)
            if self.limit is None
            else self._lines(pieces, parts, sizes, block, self.limit)
        )
        dtype = token_dtype(self.vocab_size)
        block.tokens = np.concatenate([np.empty(0, dtype), *tokens], dtype=dtype, casting="unsafe")
        return block

    def _encoded(self, pieces: list[Piece], block: Block) -> tuple[list[list[NDArray]], list[int]]:
        """The ids of each piece's parts, and the bytes of its scored text. From the first loss on, those count as 0."""
        if self.tokenizer is None or self.reader.fields.content == "ids":
            block.is_lossless = False
            return [[self._in_range(piece)] for piece in pieces], [0] * len(pieces)
        texts = [text for piece in pieces for text, _ in piece.parts]
        try:
            encoded = self.tokenizer.encode(texts)
        except UnknownCharacter as error:
            piece = next(piece for piece in pieces if any(error.character in text for text, _ in piece.parts))
            raise UserError(
                f"{piece.where_is(error.character)}: {error}. Remove it, or use data.tokenizer=bytes."
            ) from error
        every_ids, gives_back = iter(encoded), iter(self.tokenizer.gives_back(texts, encoded))
        parts, sizes = [], []
        for piece in pieces:
            size = 0
            for text, is_scored in piece.parts:
                is_whole = next(gives_back)
                if not is_whole:
                    block.lost.update(self.tokenizer.lost_characters(text))
                if is_scored:
                    block.is_lossless &= is_whole
                    size += len(text) if text.isascii() else len(text.encode())
            parts.append([next(every_ids) for _ in range(1 + len(piece.before))])
            sizes.append(size if block.is_lossless else 0)
        return parts, sizes

    def _in_range(self, piece: Piece) -> NDArray:
        ids, limit = piece.ids, self.vocab_size or MAX_VOCAB
        assert ids is not None
        if ids.min() < 0 or ids.max() >= limit:
            place = int(np.argmax((ids < 0) | (ids >= limit)))
            raise UserError(
                f"{piece.source}, row {piece.line + (place if piece.spans_lines else 0)}: token {ids[place]} is out of "
                f"range. Tokens must be 0 to {limit - 1}: fix the file, or data.vocab_size or data.tokenizer."
            )
        return ids

    def _packed(self, pieces: list[Piece], parts: list[list[NDArray]], sizes: list[int], block: Block) -> list[NDArray]:
        """Only the writer knows whether text comes before this task's first, so it adds those separators."""
        tokens, tokenizer, has_text = [], self.tokenizer, False
        for piece, (ids,), size in zip(pieces, parts, sizes, strict=True):
            if piece.starts_document and tokenizer:
                if has_text:
                    tokens.append(tokenizer.separator)
                    block.size += tokenizer.end is None
                else:
                    block.leading += 1
            tokens.append(ids)
            block.size, has_text = block.size + size, has_text or len(ids) > 0
        return tokens

    def _lines(
        self, pieces: list[Piece], parts: list[list[NDArray]], sizes: list[int], block: Block, limit: LineLimit
    ) -> list[NDArray]:
        tokens, rows, flags = [], [], []
        room, dtype, is_chat = (
            limit.tokens - (2 if limit.frame else 0),
            token_dtype(self.vocab_size),
            self.reader.fields.content == "chat",
        )
        for piece, ids, size in zip(pieces, parts, sizes, strict=True):
            if len(ids[-1]) == 0:
                block.counts["empty"] += 1
                continue
            row = np.concatenate(ids) if piece.before else ids[0]
            scored = np.repeat([flag for _, flag in piece.parts], list(map(len, ids)))[:room] if piece.before else None
            unscored = 0 if scored is None else len(scored) - int(scored.sum())
            if len(row) > room:
                if not limit.truncate or unscored == room:
                    end = " and an end token" if limit.leaves_room else ""
                    fix = "Set a larger data.length" + ("" if limit.truncate else ", or data.truncate=true")
                    raise UserError(f"{piece.where} has {len(row):,} tokens, and the limit is {room:,}{end}. {fix}.")
                block.counts["truncated"] += 1
                row = row[:room]
            if limit.frame:  # the token that opens a prompt is given with it
                row = np.concatenate([limit.frame[:1], row, limit.frame[1:]])
                scored = scored if scored is None else np.concatenate([[not unscored], scored, [True]])
                unscored += bool(unscored)
            tokens.append(row.astype(dtype, copy=False))
            rows.append((len(row), unscored, size))
            block.names.append((piece.id, NO_NUMBER) if piece.id else (piece.source, piece.line))
            block.hashes.append(content_hash(tokens[-1]))
            flags += [scored] if is_chat else []
        block.rows = np.array(rows, np.int64).reshape(-1, 3)
        block.scored = np.concatenate([np.empty(0, bool), *flags]) if is_chat else None
        return tokens
