"""Training runs of small models, and comparing what two of them learned."""

import os
from unittest import mock

from .accuracy import relative_error
from .arrays import to_numpy
from .transformers_models import import_both


def texts(count=8, tokens=12):
    torch, _ = import_both()
    return torch.randint(1, 60, (count, tokens), generator=torch.Generator().manual_seed(1))


def train(model, folder, device, resume=None, **arguments):
    """Four steps of transformers' Trainer, with its own optimizer."""
    _, transformers = import_both()
    usual = {
        "max_steps": 4,
        "per_device_train_batch_size": 2,
        "learning_rate": 1e-2,
        "adam_epsilon": 1e-4,  # or a gradient of mere rounding error would make a full step
        "save_strategy": "no",
        "use_cpu": device == "cpu",
        "disable_tqdm": True,
        "report_to": [],
        "dataloader_pin_memory": False,
    }
    model.config.use_cache = False
    with mock.patch.dict(os.environ):  # accelerate leaves its settings there
        trainer = transformers.Trainer(
            model,
            transformers.TrainingArguments(str(folder), **usual | arguments),
            train_dataset=[{"input_ids": ids, "labels": ids} for ids in texts()],
        )
        trainer.train(resume_from_checkpoint=resume and str(resume))
    return trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False).eval()


def trainable(model):
    """Copies of its trainable parameters, by name."""
    found = model.named_parameters()
    return {name: to_numpy(p.detach().float()).copy() for name, p in found if p.requires_grad}


def assert_learned_alike(found, expected, start, bound):
    """The bound is on the change, which the weights themselves would drown."""
    assert found.keys() == expected.keys()
    in_layer = [name for name in expected if ".ple." in name]
    assert in_layer
    for name in expected:
        change = expected[name] - start[name]
        if name in in_layer:
            assert change.any(), name
        if change.any():
            assert relative_error(found[name] - start[name], change) <= bound, name
