"""Lets the CUDA wheel of vLLM run a model of `engine_models` on a CPU.

With `OPTIONS`, each worker imports this before it makes a model.
The scheduler, the runner, the loader, the caches, the sampler and the Engram layer stay vLLM's.
"""

import torch
import vllm.v1.worker.cpu.shm  # noqa: F401  (it stands in for CUDA's streams and pinned memory)
from vllm import ModelRegistry
from vllm.models.qwen4_exp.nvidia import hyperconnection, model
from vllm.v1.worker import mamba_utils
from vllm.v1.worker.gpu.sample import sampler

OPTIONS = {
    "worker_extension_cls": f"{__name__}.Probe",
    "dtype": "float16",
    "skip_tokenizer_init": True,
    "enforce_eager": True,
    "max_model_len": 128,
    "max_num_seqs": 2,
    "max_num_batched_tokens": 24,
    "kv_cache_memory_bytes": 8 << 20,
    "gpu_memory_utilization": 0.01,
    "enable_prefix_caching": False,
    "kernel_config": {"enable_jit_warmup": False},
}


def register_models():
    """Or vLLM would start a process for each, only to look at the class."""
    ModelRegistry.register_model("Qwen4ExpForCausalLM", model.Qwen4ExpForCausalLM)
    for name in ("Qwen4ExpForConditionalGeneration", "Qwen4MoeForConditionalGeneration"):
        ModelRegistry.register_model(name, model.Qwen4ExpForConditionalGeneration)


class SilentExperts(torch.nn.Module):
    """Experts whose output weights are zero."""

    experts = None
    n_shared_experts = n_redundant_experts = 0
    n_logical_experts = n_physical_experts = n_local_physical_experts = n_routed_experts = 0

    def __init__(self, **options):
        super().__init__()

    def forward(self, hidden, **options):
        return 0 * hidden

    def load_weights(self, weights):
        return {name for name, _ in weights}


class PlainResidual(hyperconnection.GatedResidual):
    """In PyTorch, as Triton's interpreter is slow. No block has an output to combine."""

    def __init__(self, config, **options):
        config.params_dtype = torch.get_default_dtype()
        super().__init__(config, **options)

    def combine(self, hidden, output, injection):
        return hidden

    def combine_and_mix(self, hidden, output, injection):
        return self.mix(hidden)

    def mix(self, hidden):
        streams = hidden.float().unflatten(-1, (self.hc_count, self.hidden_size))
        if self.use_combine:
            return hidden, streams.mean(-2).to(hidden.dtype), hidden[:, : self.hc_count]
        unit = torch.nn.functional.rms_norm(
            streams, [self.hidden_size], eps=self.config.rms_norm_eps
        )
        normed = unit.flatten(-2) * (1 + self.hc_norm.weight.float())
        low = self.input_mix_weight_down(normed.to(hidden.dtype)) / self.hc_count
        gates = self.input_mix_weight_up(torch.nn.functional.silu(low)).float().sigmoid()
        return hidden, (gates * normed).view_as(streams).mean(-2).to(hidden.dtype), None


model.Qwen4ExpSparseMoeBlock = SilentExperts
model.get_fused_shared_expert_layers = lambda *arguments, **options: set()
model.GatedResidual = PlainResidual
model.QwenGatedDeltaNetAttention.forward = lambda self, hidden_states: 0 * hidden_states
torch.ops._C.init_cpu_memory_env = lambda nodes: None
sampler.get_num_nans = lambda logits: logits.isnan().sum(-1)  # the interpreter has no isnan
mamba_utils._TEMPORAL_TILES = 1  # fewer programs to interpret


class Probe:
    """Methods that a worker gets, for `collective_rpc`."""

    def table_elements(self):
        parameters = self.get_model().named_parameters()
        return sum(parameter.numel() for name, parameter in parameters if "ngram_emb" in name)

    def engram_facts(self):
        table = self.engram_tables[1].table
        facts = {name: getattr(table, name) for name in ("format", "placement", "held_rows")}
        return facts | {"in_engine": self.table_elements()}
