"""What each rank of test_fine_tuning.py checks: `python -m support.training_ranks FOLDER [cuda]`.

That is one NCCL rank, or else two Gloo ranks. A check that passes leaves a file in FOLDER/passed.
"""

import datetime
import os
import sys
import traceback
from pathlib import Path

import peft
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from flash_engram.transformers import from_pretrained, train_rows

from . import transformers_models as models
from .arrays import to_numpy
from .training import assert_learned_alike, texts, trainable


def new_model(folder, device, lora):
    model = from_pretrained(folder / "model", "host", device=device, experts_implementation="eager")
    if lora:
        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear"))
    train_rows(model, texts())
    return model.train()


def descend(model, device, alone=False):
    """Each rank takes its part of the texts. The mean of their gradients is that of all."""
    ids = texts() if alone else texts().chunk(dist.get_world_size())[dist.get_rank()]
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.05)
    for _ in range(2):
        model(input_ids=ids.to(device), labels=ids.to(device), use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def alone(folder, device, lora):
    model = new_model(folder, device, lora)
    start = trainable(model)
    descend(model, device, alone=True)
    return trainable(model), start


def ddp(folder, device):
    model = new_model(folder, device, lora=True)
    maps = Path("/proc/self/maps").read_text().splitlines()
    segments = [None, None]  # of System V, whose inode is its id
    dist.all_gather_object(segments, [line.split()[4] for line in maps if "/SYSV" in line])
    assert len(segments[0]) == 1
    assert segments[0] == segments[1]
    descend(torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True), device)
    assert_learned_alike(trainable(model), *alone(folder, device, lora=True), 1e-3)


def sharded(model, device, **options):
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def fsdp(folder, device):
    model = sharded(new_model(folder, "cpu", lora=False), device)  # FSDP2 moves the parameters
    descend(model, device)
    expected, start = alone(folder, device, lora=False)
    whole = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    found = {name: to_numpy(whole[name]) for name in expected}
    assert_learned_alike(found, expected, start, 1e-2)
    model.save_pretrained(folder / "saved", state_dict=whole, is_main_process=not dist.get_rank())
    dist.barrier()
    saved = trainable(from_pretrained(folder / "saved", "disk"))
    assert_learned_alike(saved, found, start, 0)

    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    model = sharded(new_model(folder, device, lora=False), device, mp_policy=policy)
    descend(model, device)
    delta = model.get_parameter(models.TABLE + "trained_delta").full_tensor()
    assert delta.isfinite().all()
    assert delta.any()


def run(folder, device, rank, ranks, checks):
    backend, timeout = "nccl" if device == "cuda" else "gloo", datetime.timedelta(seconds=120)
    dist.init_process_group(backend, f"file://{folder}/store", timeout, ranks, rank)
    for check in checks:
        check(folder, device)
        (folder / "passed" / f"{device}-{check.__name__}-{rank}").touch()
    dist.destroy_process_group()


def main(folder, device="cpu"):
    torch.set_num_threads(1)
    (folder / "passed").mkdir()
    models.text_model().save_pretrained(folder / "model")
    if device == "cuda":
        torch.cuda.set_device(0)
        torch.backends.cudnn.allow_tf32 = False
        run(folder, device, 0, 1, [fsdp])
        return
    for rank in range(2):
        if os.fork() == 0:
            try:
                run(folder, device, rank, 2, [ddp, fsdp])
            except BaseException:
                traceback.print_exc()
            os._exit(0)
    for _ in range(2):
        os.wait()


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
