"""A vLLM engine on the CPU whose scheduler runs in the test's process."""

import contextlib

import numpy as np
from vllm import LLM, SamplingParams, TokensPrompt
from vllm.distributed import cleanup_dist_env_and_memory

from .engine_models import TOLERANCE, log_probabilities
from .vllm_without_kernels import OPTIONS, register_models

register_models()


@contextlib.contextmanager
def engine(folder, asked, **options):
    if asked is not None:
        options["additional_config"] = {"flash_engram": asked}
    try:
        llm = LLM(str(folder), disable_log_stats=False, **OPTIONS | options)
        try:
            yield llm
        finally:
            llm.llm_engine.engine_core.shutdown()
    finally:
        cleanup_dist_env_and_memory()


def assert_as_transformers(llm, model, prompts, tokens=3, after_step=lambda step: None):
    sampling = SamplingParams(
        temperature=0, max_tokens=tokens, ignore_eos=True, logprobs=0, detokenize=False
    )
    results, steps = {}, 0
    for number, prompt in enumerate(prompts):
        llm.llm_engine.add_request(str(number), TokensPrompt(prompt_token_ids=prompt), sampling)
    while llm.llm_engine.has_unfinished_requests():
        results |= {int(result.request_id): result for result in llm.llm_engine.step()}
        after_step(steps := steps + 1)
    for number, prompt in enumerate(prompts):
        (output,) = results[number].outputs
        chosen = list(output.token_ids)
        assert len(chosen) == tokens
        found = [step[token].logprob for step, token in zip(output.logprobs, chosen, strict=True)]
        np.testing.assert_allclose(found, log_probabilities(model, prompt, chosen), atol=TOLERANCE)
    return results
