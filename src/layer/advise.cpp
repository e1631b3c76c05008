// Tells a layer's table which rows some tokens will read.
#include <algorithm>
#include <utility>

#include "base/contiguous.hpp"
#include "base/error.hpp"
#include "batch/content_check.hpp"
#include "layer/layer.hpp"

namespace engram {
namespace {

void check_contents(const Batch& batch, const HashParams& hash) {
  for (int64_t i = 0; batch.cu_seqlens && i <= batch.sequences; ++i) {
    throw_if(check_offset(batch, i));
  }
  for (int64_t b = 0; batch.tokens > 0 && b < batch.sequences; ++b) {
    Sequence sequence = sequence_span(batch, b);
    throw_if(check_sequence(batch, hash, sequence));
    throw_if(read_header(batch, sequence));
    for (int64_t t = sequence.begin; sequence.live && t < sequence.end; ++t) {
      if (const Fault fault = check_token(batch, hash, t)) throw_if(fault);
    }
  }
}

/// Uses no device, and hashes in pieces, so that a prompt of any length takes no more memory.
void advise_on_host(Batch batch, const BatchArgs& args, const HashConstants& constants,
                    Placement& table) {
  std::array<ContiguousHostArray, kBatchFields.size()> arrays;
  for (size_t i = 0; i < arrays.size(); ++i) {
    const Tensor& given = args.*kBatchFields[i].argument;
    if (!given) continue;
    arrays[i] = ContiguousHostArray(given);
    batch.*kBatchFields[i].array = arrays[i].tensor().ints();
  }
  const HashParams hash = constants.params();
  check_contents(batch, hash);
  if (!table.takes_advice() || batch.tokens == 0) return;

  const int32_t heads = constants.description().heads();
  std::array<int64_t, 1024> ids{};
  int64_t count = 0;
  const auto flush = [&] {
    table.advise({{ids.data()}, sizeof(int64_t)}, std::exchange(count, 0));
  };
  for (int64_t b = 0; b < batch.sequences; ++b) {
    const Sequence sequence = sequence_at(batch, b);
    for (int64_t t = sequence.begin; sequence.live && t < sequence.end; ++t) {
      for (int32_t head = 0; head < heads; ++head) {
        ids[count++] = row_id_of(batch, hash, sequence, t, head);
        if (count == std::ssize(ids)) flush();
      }
    }
  }
  flush();
}

}  // namespace

void Layer::advise(const BatchArgs& args, const std::shared_ptr<State>& state,
                   engram_stream stream) {
  BatchCall call{plan_batch(args, hasher_->description(), view_of(state.get()))};
  if (args.rows) bad_value("rows: advice takes none, since a call with rows reads no table");
  const auto all_in = [&](Place place) {
    return std::ranges::all_of(kBatchFields, [&](const BatchField& field) {
      const Tensor& given = args.*field.argument;
      return !given || given.place.is_host() || given.place == place;
    });
  };
  if (all_in({}) && (!state || context().place().is_host())) {
    return advise_on_host(call.batch, args, hasher_->constants(), table_->placement());
  }
  if (!table_->placement().takes_advice() && all_in(context().place())) return;

  const int64_t count = call.batch.tokens * hasher_->description().heads();
  ContentCheck check;
  Address row_ids;
  Lease lease(context(), context().queue(stream), [&](Scratch& scratch) {
    check = {state ? call.batch.sequences : 0, scratch};
    call.scratch = scratch;
    hasher_->kernels().plan(call.batch, scratch);
    row_ids = scratch.device(bytes_of(DType::kI64, count));
  });
  call.batch = check.stage(call.batch, args, hasher_->constants().params(), lease);
  if (count == 0) return;
  call.faults = lease.faults();
  lease.keep(hasher_);
  lease.keep(state);
  hasher_->kernels().run(call, row_ids, lease.queue());
  table_->advise_in_stream({row_ids, sizeof(int64_t)}, count, lease);
}

}  // namespace engram
