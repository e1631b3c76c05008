#include "c_api/handles.hpp"

namespace {

using engram::guarded;
using engram::required;

engram::Hasher& hasher_of(const engram_hasher* handle) {
  return *required("hasher", handle).hasher;
}

}  // namespace

engram_status engram_hasher_load(const engram_source* source, const engram_hasher_options* options,
                                 engram_hasher** hasher) {
  return guarded([&] {
    engram_hasher*& result = required("hasher", hasher);
    const auto in =
        options == nullptr ? engram_hasher_options{} : engram::read_struct("options", options);
    const auto context =
        std::make_shared<engram::Context>(engram::to_backend(in.device), in.threads);
    result = new engram_hasher{
        std::make_shared<engram::Hasher>(context, engram::read_hash(engram::to_source(source)))};
  });
}

void engram_hasher_free(engram_hasher* hasher) { delete hasher; }

engram_status engram_hasher_get_info(const engram_hasher* hasher, engram_hasher_info* info) {
  return guarded([&] {
    const engram::Hasher& from = hasher_of(hasher);
    engram::write_struct("info", info,
                         {.device = from.context().device_name().c_str(),
                          .memory = from.context().place().memory,
                          .device_index = from.context().place().index,
                          .order = from.description().order(),
                          .heads = from.description().heads(),
                          .vocab_size = from.description().vocab_size});
  });
}

engram_status engram_hasher_run(engram_hasher* hasher, const engram_batch* batch,
                                const engram_tensor* out, engram_stream stream) {
  return guarded([&] {
    const engram::BatchWithState in = engram::to_batch(batch);
    if (in.state)
      engram::bad_value("state: a hasher has none; give past_ids, or use the layer's row_ids");
    if (in.args.rows) engram::bad_value("rows: a hasher takes none");
    hasher_of(hasher).run(in.args, {}, engram::to_tensor("out", out), stream);
  });
}

engram_status engram_hasher_check(engram_hasher* hasher, engram_stream stream) {
  return guarded([&] { hasher_of(hasher).context().check(true, stream); });
}

engram_status engram_hasher_poll(engram_hasher* hasher) {
  return guarded([&] { hasher_of(hasher).context().check(false, nullptr); });
}
