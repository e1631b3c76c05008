"""A vLLM engine in a process of its own, so that several can start together on one GPU.

`EngineProcess` runs this file as that process, and calls the methods of `_Engine` through pipes.
"""

import ctypes
import json
import mmap
import os
import resource
import subprocess
import sys
import time
import traceback

# Nothing leaves the machine, and the engine's core runs in its caller's process.
PRIVATE = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}
# With Triton's kernels only, since the others take many minutes to compile. Tuning them would take
# minutes too, and engines that tune side by side would choose different ones.
_QUICK_ENVIRONMENT = {
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_USE_DEEP_GEMM": "0",
    "VLLM_TRITON_FORCE_FIRST_CONFIG": "1",
}
GPU_OPTIONS = {
    "dtype": "bfloat16",
    "skip_tokenizer_init": True,
    "enable_prefix_caching": False,
    "gpu_memory_utilization": 0.02,  # only checked at the start, with kv_cache_memory_bytes
    "gdn_prefill_backend": "triton",
    "kernel_config": {"enable_jit_warmup": False, "moe_backend": "triton"},
}


class EngineProcess:
    """Starts at once; the first call waits for it. `options` are those of `vllm.LLM`, and
    `repeats`: see `_repeat_last_experts`."""

    def __init__(self, folder, log, python=sys.executable, **options):
        self._log = log
        with open(log, "w") as errors:
            self._process = subprocess.Popen(
                [python, "-P", __file__, json.dumps(options | {"model": str(folder)})],
                env=os.environ | PRIVATE | _QUICK_ENVIRONMENT,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
            )

    def send(self, method, **arguments):
        """Returns a function that waits for the result."""
        if self._process.poll() is None:
            print(json.dumps([method, arguments]), file=self._process.stdin, flush=True)
        return self._receive

    def call(self, method, **arguments):
        return self.send(method, **arguments)()

    def _receive(self):
        if not (line := self._process.stdout.readline()):
            raise RuntimeError(
                f"the engine ended; {self._log} has:\n{self._log.read_text()[-4000:]}"
            )
        return json.loads(line)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._process.kill()
        self._process.communicate()


def _timed(owner, name):
    """Gives the list to which each call of the method adds its seconds."""
    method, seconds = getattr(owner, name), []

    def timed(*arguments):
        start = time.perf_counter()
        result = method(*arguments)
        seconds.append(time.perf_counter() - start)
        return result

    setattr(owner, name, timed)
    return seconds


def _repeat_last_experts(repeats):
    """The last layer runs its experts that often, and so stands for many layers.

    Real layers would cost the host too: each is a group of vLLM's cache, for which every step
    updates metadata in Python. These are only more nodes of a CUDA graph.
    """
    from vllm.models.qwen4_exp.nvidia.model import Qwen4ExpDecoderLayer

    make = Qwen4ExpDecoderLayer.__init__

    def make_and_repeat(layer, *arguments, **options):
        make(layer, *arguments, **options)
        once = layer.mlp.forward

        def repeated(hidden):
            for _ in range(repeats - 1):
                once(hidden)
            return once(hidden)

        if layer.layer_idx == layer.config.num_hidden_layers - 1:
            layer.mlp.forward = repeated

    Qwen4ExpDecoderLayer.__init__ = make_and_repeat


def _pages_read():
    """From a disk, by this process."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock * 512 // mmap.PAGESIZE


class _Engine:
    def __init__(self, options):
        import torch
        import vllm
        from vllm.models.qwen4_exp import Qwen4ExpForCausalLM
        from vllm.v1.sample.ops import topk_topp_triton
        from vllm.v1.worker.gpu.async_utils import AsyncOutput

        # Or vLLM would start another process, only to look at the class.
        vllm.ModelRegistry.register_model("Qwen4ExpForCausalLM", Qwen4ExpForCausalLM)
        # Only vLLM's warm-up asks for top-k, whose kernel is slow to compile.
        topk_topp_triton.is_supported = lambda vocab_size: False
        if repeats := options.pop("repeats", None):
            _repeat_last_experts(repeats)
        self._replays = _timed(torch.cuda.CUDAGraph, "replay")
        self._waits = _timed(AsyncOutput, "get_output")
        self._engine = vllm.LLM(**options).llm_engine
        self._requests = 0

    def _add(self, prompts, tokens, **sampling):
        from vllm import SamplingParams, TokensPrompt

        settings = SamplingParams(max_tokens=tokens, ignore_eos=True, detokenize=False, **sampling)
        first, self._requests = self._requests, self._requests + len(prompts)
        for number, prompt in enumerate(prompts, first):
            self._engine.add_request(str(number), TokensPrompt(prompt_token_ids=prompt), settings)
        return first

    def generate(self, prompts, tokens, cut=None):
        """Greedily. `cut` is a file, which is emptied once there are three tokens."""
        first, error = self._add(prompts, tokens, temperature=0), None
        chosen = [[] for _ in prompts]
        self._replays.clear()
        try:
            while self._engine.has_unfinished_requests():
                for output in self._engine.step():
                    chosen[int(output.request_id) - first] = list(output.outputs[0].token_ids)
                if cut and len(chosen[0]) == 3:
                    os.truncate(cut, 0)
        except RuntimeError as failure:
            if not cut:
                raise
            error = str(failure)
        return {"tokens": chosen, "replays": len(self._replays), "error": error}

    def unmap_pages(self, files):
        """Of this process's mappings of those files. Mapped pages cannot be evicted."""
        madvise = ctypes.CDLL(None).madvise
        madvise.argtypes = ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int
        with open("/proc/self/maps") as maps:
            for span, *_, path in (line.rstrip("\n").split(maxsplit=5) for line in list(maps)):
                begin, end = (int(address, 16) for address in span.split("-"))
                if path in files and madvise(begin, end - begin, mmap.MADV_DONTNEED) != 0:
                    raise OSError(f"the pages of {path} stay mapped")

    def time(self, prompts, tokens):
        """Of a prompt's first token, or else of a step of decoding: the seconds, and the share of
        them in which the host waited for the GPU. Then the pages that the whole call read from a
        disk. The tokens are random, and so are their rows."""
        pages = _pages_read()
        self._add(prompts, tokens, temperature=2.0)
        self._waits.clear()
        marks = [(time.perf_counter(), 0.0)]
        while self._engine.has_unfinished_requests():
            self._engine.step()
            marks.append((time.perf_counter(), sum(self._waits)))
        if tokens > 1:
            marks = marks[4:-2]  # the steps in which the engine's pipeline is full
        seconds, waited = (last - first for first, last in zip(marks[0], marks[-1], strict=True))
        steps = len(marks) - 1 if tokens > 1 else 1
        return seconds / steps, waited / seconds, _pages_read() - pages


def _serve():
    results = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # vLLM logs to standard output
    try:
        engine = _Engine(json.loads(sys.argv[1]))
        for line in sys.stdin:
            method, arguments = json.loads(line)
            print(json.dumps(getattr(engine, method)(**arguments)), file=results, flush=True)
    except BaseException:
        traceback.print_exc()
    os._exit(1)  # a failed engine's threads would keep the process, and its caller, waiting


if __name__ == "__main__":
    _serve()
