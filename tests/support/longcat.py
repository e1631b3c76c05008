"""Small LongCat checkpoints, and the model's input embedding in Python's own integers."""

from dataclasses import dataclass

import numpy as np

from .formats import write_checkpoint

EOS = 2


@dataclass
class LongCat:
    vocab_size: int
    order: int
    sizes: list
    ignored: tuple = ()
    words: np.ndarray | None = None
    tables: tuple = ()
    projections: tuple = ()

    def row_ids(self, ids):
        """Of one sequence. A negative id is a masked token."""
        rows = np.full((len(ids), len(self.sizes)), -1)
        for t in range(len(ids)):
            digits = []
            for token in map(int, ids[t::-1]):
                if token < 0 or token in self.ignored or (digits and token == EOS):
                    break
                digits.append(token)
            for i, size in enumerate(self.sizes if digits else ()):
                order = i * (self.order - 1) // len(self.sizes) + 2
                number = sum(token * self.vocab_size**d for d, token in enumerate(digits[:order]))
                rows[t, i] = sum(self.sizes[:i]) + number % size
        return rows

    def embed(self, ids):
        rows, words = self.row_ids(ids), self.words[ids].astype(np.float64)
        total = (
            words
            + np.vstack(self.tables)[rows].reshape(len(ids), -1)
            @ np.hstack(self.projections, dtype=np.float64).T
        )
        return np.where(rows[:, :1] < 0, words, total / (1 + len(self.sizes)))


def longcat_config(late, vocab_size, width, ratio, order, heads):
    """Of 2.0 and later, or of Flash-Lite; and the model without its weights."""
    config = {"vocab_size": vocab_size, "hidden_size": width, "eos_token_id": EOS}
    if late:
        config |= {"architectures": ["LongcatCausalLM"], "oe_vocab_size_ratio": ratio}
        config |= {"oe_neighbor_num": order, "oe_split_num": heads}
    else:
        config |= {"model_type": "longcat_flash_ngram", "ngram_vocab_size_ratio": ratio}
        config |= {"emb_neighbor_num": order, "emb_split_num": heads}
    sizes = [int(ratio * vocab_size) + 2 * i + 1 for i in range(heads * (order - 1))]
    return config, LongCat(vocab_size, order, sizes)


def write_longcat(folder, late=False, shape=None, **changes):
    """With the tables in a file of their own. Returns the model."""
    shape = shape or ((20, 24, 1.57, 5, 2) if late else (20, 24, 3, 4, 2))
    config, model = longcat_config(late, *shape)
    rng, width = np.random.default_rng(0), shape[1] // len(model.sizes)
    model.words = rng.standard_normal(shape[:2], np.float32)
    model.tables = [rng.standard_normal((size, width), np.float32) for size in model.sizes]
    model.projections = [rng.standard_normal((shape[1], width), np.float32) for _ in model.sizes]
    stems = ("oe_embed_tokens", "oe_embed_proj")
    if not late:
        stems = ("ngram_embeddings.embedders.", "ngram_embeddings.post_projs.")
    tables, dense = (
        {f"model.{stem}{i}.weight": tensor for i, tensor in enumerate(tensors)}
        for stem, tensors in zip(stems, (model.tables, model.projections), strict=True)
    )
    dense["model.embed_tokens.weight"] = model.words
    write_checkpoint(folder, config | changes, dense, tables)
    return model
