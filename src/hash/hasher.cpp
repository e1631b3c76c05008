#include "hash/hasher.hpp"

#include "batch/content_check.hpp"

namespace engram {

Hasher::Hasher(std::shared_ptr<Context> context, HashDescription description)
    : context_(std::move(context)),
      constants_(std::move(description)),
      kernels_(context_->backend().new_hash_kernels(constants_)) {}

void Hasher::run(const BatchArgs& args, const History& history, const Tensor& out,
                 engram_stream stream) {
  BatchCall call{plan_batch(args, description(), history.view)};
  expect_present("out", out);
  expect_dtype("out", out, {DType::kI64});
  expect_shape("out", out, args.input_ids.shape.plus({description().heads()}),
               "the ids' shape plus a row for each head");
  expect_apart("out", out, args);

  ContentCheck check;
  Lease lease(*context_, context_->queue(stream), [&](Scratch& scratch) {
    check = {history.view ? call.batch.sequences : 0, scratch};
    call.scratch = scratch;
    kernels_->plan(call.batch, scratch);
  });
  call.batch = check.stage(call.batch, args, constants_.params(), lease);
  call.faults = lease.faults();
  const Address ids = lease.staging().output("out", out).data;
  if (call.batch.tokens == 0) return;
  lease.keep(shared_from_this());
  lease.keep(history.owner);
  kernels_->run(call, ids, lease.queue());
  lease.finish();
}

}  // namespace engram
