"""Writing one split's blocks of tokens into the cache."""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from diffusion.data.cache import Meta
from diffusion.data.journal import Journal, State
from diffusion.data.names import write_names
from diffusion.data.tokens.encoder import Block, Encoder, in_tasks, token_dtype
from diffusion.data.tokens.readers import Chunk


class SplitWriter:
    """Writes NAME.tokens and, for one example a line, NAME.index, NAME.hashes, names and a chat's NAME.scored."""

    def __init__(self, journal: Journal, name: str, encoder: Encoder) -> None:
        self.journal, self.name, self.encoder = journal, name, encoder
        self.tokens = journal.writer(f"{name}.tokens", token_dtype(encoder.vocab_size))

    def write(self, chunks: Iterable[Chunk], in_parallel: bool) -> tuple[Meta, State]:
        """What the fingerprint is made of, and all that was counted."""
        limit = self.encoder.limit
        start = {"scored": 0, "bytes": 0, "largest": 0, "is_lossless": True, "counts": {}, "lost": {}, "checksum": 0}
        start |= {"shortest": limit.tokens, "longest": 0} if limit else {}
        state = self.journal.run(self.name, start, in_tasks(chunks), self.encoder, self._add, in_parallel)
        is_whole = state["is_lossless"] and not state["counts"].get("truncated")
        part = {"hash": self.tokens.hash.hexdigest(), "scored": state["scored"], "largest": state["largest"]}
        part["bytes"] = state["bytes"] if is_whole else None
        if limit:
            part |= {name: state[name] for name in ("shortest", "longest")}
            part["index_hash"] = self.journal.writer(f"{self.name}.index", np.int64).hash.hexdigest()
        if self.encoder.reader.fields.content == "chat":
            part["scored_hash"] = self.journal.writer(f"{self.name}.scored", bool).hash.hexdigest()
        return part, state

    def _add(self, state: State, block: Block) -> None:
        tokens = self._add_rows(state, block) if self.encoder.limit else self._add_packed(state, block)
        self.tokens.write(tokens)
        state["largest"] = max(state["largest"], int(tokens.max(initial=0)))
        state["checksum"] += block.checksum
        state["is_lossless"] &= block.is_lossless
        for name, counted in (("counts", block.counts), ("lost", block.lost)):
            state[name] = dict(Counter(state[name]) + counted)

    def _add_packed(self, state: State, block: Block) -> np.ndarray:
        tokens, tokenizer = block.tokens, self.encoder.tokenizer
        if tokenizer and self.tokens.values and block.leading:
            tokens = np.concatenate([*[tokenizer.separator] * block.leading, tokens])
            state["bytes"] += block.leading if tokenizer.end is None else 0
        state["scored"] += len(tokens)
        state["bytes"] += block.size
        return tokens

    def _add_rows(self, state: State, block: Block) -> np.ndarray:
        lengths, unscored, sizes = block.rows.T
        sizes = sizes if state["is_lossless"] else np.zeros_like(sizes)
        stops = self.tokens.values + lengths.cumsum()
        self.journal.writer(f"{self.name}.index", np.int64).write(
            np.stack([stops - lengths, stops, unscored, sizes], 1)
        )
        self.journal.writer(f"{self.name}.hashes", np.int64).write(block.hashes)
        write_names(self.journal, self.name, block.names)
        if block.scored is not None:
            self.journal.writer(f"{self.name}.scored", bool).write(block.scored)
        state["scored"] += int((lengths - unscored).sum())
        state["bytes"] += int(sizes.sum())
        state["shortest"] = int(lengths.min(initial=state["shortest"]))
        state["longest"] = int(lengths.max(initial=state["longest"]))
        return block.tokens
