"""A second set of weights beside a checkpoint, named as transformers names a variant."""

import dataclasses
import json

import numpy as np

from .checkpoints import qwen_tensors, write_safetensors


def other_weights(model):
    return dataclasses.replace(model, table=model.table[::-1].copy(), conv=-model.conv)


def write_variant(folder, model, variant):
    """Gives the names of its index and its two parts, of which the second has the layer."""
    index, places = f"model.safetensors.index.{variant}.json", {}
    parts = {
        f"model.{variant}-00001-of-00002.safetensors": {"lm_head.weight": np.ones(3, np.float32)},
        f"model.{variant}-00002-of-00002.safetensors": qwen_tensors(model),
    }
    for name, tensors in parts.items():
        write_safetensors(folder / name, tensors)
        places |= dict.fromkeys(tensors, name)
    (folder / index).write_text(json.dumps({"weight_map": places}))
    return [index, *parts]
