#include "backends/webgpu/hash/hash.hpp"

namespace engram::webgpu {

WebGpuHash::WebGpuHash(Device& device, Memory& memory, const HashConstants& hash)
    : device_(device),
      hash_(hash.description()),
      multipliers_(upload_all(memory, hash_.multipliers)),
      heads_(upload_all(memory, hash.heads())),
      token_map_(upload_all(memory, hash_.token_map)) {
  static_assert(sizeof(HeadRange) == 3 * sizeof(int64_t), "lib/hash.wgsl reads it so");
}

void WebGpuHash::plan(const Batch& sizes, Scratch& scratch) const {
  const Plan plan(hash_, sizes.tokens, sizes.sequences, {}, scratch);
}

void WebGpuHash::run(const BatchCall& call, Address row_ids, Queue /*queue*/) const {
  Scratch scratch = call.scratch;
  const Plan plan(hash_, call.batch.tokens, call.batch.sequences, call.faults, scratch);
  const int64_t token_bytes = int64_t{hash_.heads()} * kIdBytes;
  Commands commands(device_);
  plan.check_batch(commands, call.batch);
  for_each_window(
      call.batch.tokens, device_.fit("one token's row ids", token_bytes),
      [&](Window tokens) { hash(commands, plan, tokens, row_ids + tokens.first * token_bytes); });
  commands.submit();
}

void WebGpuHash::hash(Commands& commands, const Plan& plan, Window tokens, Address row_ids) const {
  Dispatch kernel = plan.kernel(commands, "hash/hash");
  multipliers_.bind(kernel, "multipliers", kIdBytes);
  heads_.bind(kernel, "heads", kIdBytes);
  token_map_.bind(kernel, "token_map", sizeof(int32_t));
  kernel.bind("row_ids", IntArray{row_ids, kIdBytes}, tokens.count * hash_.heads())
      .set("first_token", tokens.first)
      .set("heads_per_order", hash_.heads() / (hash_.order() - 1))
      .set("eos", hash_.eos >= 0 && hash_.eos < hash_.vocab_size ? hash_.eos : kNoToken)
      .set("fill", hash_.fill)
      .set("mask_cuts_own_history", hash_.mask_cuts_own_history)
      .set("polynomial", hash_.polynomial)
      .run_threads(tokens.count * hash_.heads());
}

}  // namespace engram::webgpu
