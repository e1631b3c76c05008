"""The share of rows that a table on disk need not read, on your own texts, beside an LRU cache.

The texts are served together, in calls of 2,048 tokens of GPT-2's tokenizer. All heads of one
n-gram size see the same repeats, so this runs one of the eight, with an eighth of the cache.
"""

import argparse
import functools
import re
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

import flash_engram as fe
from bench.layers import FAMILIES
from bench.settings import Settings

CALL = 2048
HEADS = 8
MEBIBYTES = (0, 16, 64, 256, 1024)


def calls_of(texts: list[Path]) -> np.ndarray:
    """(calls, CALL) tokens. Each text is read in order, at random times."""
    tokenizer = Tokenizer.from_pretrained("openai-community/gpt2")
    random = np.random.default_rng(0)
    calls, times = [], []
    for path in texts:
        paragraphs = re.split(r"\n\s*\n", path.read_text(errors="replace"))
        ids = tokenizer.encode("\n".join(" ".join(lines.split()) for lines in paragraphs)).ids
        calls.append(np.reshape(ids[: len(ids) // CALL * CALL], (-1, CALL)))
        times.append(np.sort(random.random(len(calls[-1]))))
    return np.concatenate(calls)[np.argsort(np.concatenate(times))].astype(np.int64)


def row_ids(tokens: np.ndarray, order: int, rows: int) -> np.ndarray:
    """A random row of its own for each n-gram, as a table of the real size nearly gives."""
    ngrams, numbers, count = tokens.ravel(), [], 0
    for back in range(1, order):
        longer = ngrams * (tokens.max() + 1) + np.roll(tokens.ravel(), back)
        distinct, ngrams = np.unique(longer, return_inverse=True)
        numbers.append(count + ngrams)
        count += len(distinct)
    if count > rows:
        raise SystemExit(f"the texts have {count} n-grams, but the table has only {rows} rows")
    chosen = np.random.default_rng(0).choice(rows, count, replace=False)
    return chosen[np.stack(numbers, -1)].reshape(len(tokens), -1)


def lru_hits(calls: np.ndarray, rows: int) -> float:
    cache = functools.lru_cache(rows)(int)
    for ids in calls:
        for row in dict.fromkeys(ids.tolist()):
            cache(row)
    return 1 - cache.cache_info().misses / calls.size


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.cache_hits", description=__doc__)
    parser.add_argument("texts", type=Path, nargs="+", metavar="TEXT")
    parser.add_argument("--scratch", type=Path, default=Path("build/scratch"))
    arguments = parser.parse_args()
    arguments.scratch.mkdir(parents=True, exist_ok=True)
    tokens = calls_of(arguments.texts)
    print(f"{tokens.size:,} tokens; cache_bytes of {', '.join(map(str, MEBIBYTES))} MiB")
    for family in FAMILIES:
        folder = family.checkpoint(Settings(False, 0, 1, arguments.scratch))
        load = functools.partial(fe.Table.load, folder, placement="disk")
        table = load()
        calls = row_ids(tokens, family.heads // HEADS + 1, table.rows)
        ours, lru = [], []
        for size in MEBIBYTES:
            table = load(cache_bytes=(size << 20) // HEADS)
            for ids in calls:
                table.lookup_stored(ids)
            ours.append(f"{table.stats()['hits'] / calls.size:.1%}")
            lru.append(f"{lru_hits(calls, (size << 20) // HEADS // table.row_bytes):.1%}")
        limit = 1 - len(np.unique(calls)) / calls.size
        print(f"{family.title}: {', '.join(ours)}; LRU {', '.join(lru)}; any size {limit:.1%}")


if __name__ == "__main__":
    main()
