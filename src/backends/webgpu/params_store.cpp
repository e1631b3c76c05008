#include "backends/webgpu/params_store.hpp"

#include "backends/webgpu/device.hpp"

namespace engram::webgpu {

void ParamsStore::trim() {
  if (numbers_.size() < kKeptEntries) return;
  numbers_.clear();
  flushed_ = 0;
}

ParamsStore::Spot ParamsStore::spot_of(size_t number) const {
  return {buffer_of(address_of(pages_[number / kPageEntries].buffer)),
          static_cast<uint32_t>(number % kPageEntries * sizeof(Params))};
}

ParamsStore::Spot ParamsStore::add(const Params& params) {
  const auto found = numbers_.find({params.data(), params.size()});
  if (found != numbers_.end()) return spot_of(found->second);
  const size_t number = numbers_.size();
  if (number / kPageEntries == pages_.size()) {
    pages_.push_back({device_.allocate(kPageEntries * sizeof(Params),
                                       WGPUBufferUsage_Uniform | WGPUBufferUsage_CopyDst)});
  }
  Params& kept = pages_[number / kPageEntries].entries[number % kPageEntries];
  kept = params;
  numbers_.emplace(std::string_view(kept.data(), kept.size()), number);
  return spot_of(number);
}

void ParamsStore::flush() {
  while (flushed_ < numbers_.size()) {
    const size_t first = flushed_ % kPageEntries;
    const size_t count = std::min(numbers_.size() - flushed_, kPageEntries - first);
    const Spot spot = spot_of(flushed_);
    wgpu().QueueWriteBuffer(device_.queue(), spot.page, spot.offset,
                            &pages_[flushed_ / kPageEntries].entries[first],
                            count * sizeof(Params));
    flushed_ += count;
  }
}

}  // namespace engram::webgpu
