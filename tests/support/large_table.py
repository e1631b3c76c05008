"""`python -m support.large_table FOLDER` fine-tunes a model with a sparse table of the released
size, and prints what that added to the peak memory of the same run with a tiny table."""

import json
import resource
import sys
from pathlib import Path

import numpy as np
import peft
from safetensors.numpy import load_file

from flash_engram.transformers import from_pretrained, train_rows

from . import transformers_models as models
from .checkpoints import QWEN_PREFIX, Hole, primes_from, write_safetensors
from .training import texts, train


def write_large(small, folder):
    """Qwen3.8-Flash-Next's 320,001,536 rows of 160, in files of their own as it has them."""
    folder.mkdir()
    tensors = load_file(small / "model.safetensors")
    dense = {name: t for name, t in tensors.items() if not name.startswith(models.TABLE)}
    sizes = primes_from(20_000_000, 16)
    dense[QWEN_PREFIX + "ple_embedding.ngram_heads_vocab_sizes"] = sizes
    dense[QWEN_PREFIX + "ple_embedding.ngram_heads_offsets"] = np.cumsum(sizes) - sizes
    files = [dense | {models.TABLE + "weight_scale": np.ones(1, np.float32)}]
    shard = Hole((2_500_012, 160), "float8_e4m3fn")
    files += [{f"{models.TABLE}shard_{k}.weight": shard} for k in range(128)]
    index = {}
    for number, held in enumerate(files, 1):
        name = f"model-{number:05}-of-{len(files):05}.safetensors"
        write_safetensors(folder / name, held)
        index |= dict.fromkeys(held, name)
    text = json.dumps({"metadata": {}, "weight_map": index})
    (folder / "model.safetensors.index.json").write_text(text)
    (folder / "config.json").write_text((small / "config.json").read_text())
    models.change_config(folder, ngram_vocab_size_base=20_000_000, split_ngram_parts=128)


def fine_tune(folder):
    """Gives the table's module, and the process's peak memory so far."""
    model = from_pretrained(folder, "disk", experts_implementation="eager")
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear"))
    train_rows(model, texts())
    out = folder.with_name(folder.name + "-tuned")
    train(model, out, "cpu", save_strategy="steps", save_steps=4)
    merged = model.merge_and_unload()
    merged.save_pretrained(out / "merged")
    table = models.engram_layers(from_pretrained(out / "merged", "disk"))[0].ple_embedding
    return table.ngram_embedding, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def main(folder):
    models.text_model(heads_per_ngram=8, ple_embed_dim=2560).save_pretrained(folder / "small")
    write_large(folder / "small", folder / "large")
    _, before = fine_tune(folder / "small")
    embedding, after = fine_tune(folder / "large")
    saved = (folder / "large-tuned").rglob("*.safetensors")
    found = {
        "table_bytes": embedding.table.nbytes,
        "rows_learned": int(embedding.trained_delta.any(1).sum()),
        "added_bytes": after - before,
        "written_bytes": sum(f.stat().st_size for f in saved if f.stat().st_nlink == 1),
    }
    print(json.dumps(found))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
