// The insides of the C interface's opaque handles, and the arguments that several of its parts
// take.
#pragma once

#include "c_api/boundary.hpp"
#include "c_api/source.hpp"
#include "engram/engram.h"
#include "layer/layer.hpp"

struct engram_layer {
  std::shared_ptr<engram::Layer> layer;
};

struct engram_table {
  std::shared_ptr<engram::Table> table;
};

struct engram_hasher {
  std::shared_ptr<engram::Hasher> hasher;
};

struct engram_state {
  std::shared_ptr<engram::State> state;
};

/// Its rows never change, but it comes to record the tables that it is set on.
struct engram_overlay {
  std::shared_ptr<const engram::Overlay> overlay;  // under brief_lock
};

namespace engram {

/// From a list that ends with NULL, or from NULL.
std::vector<Overlay> to_overlays(engram_overlay* const* list);

/// After the overlays were set on this table.
void record_table(engram_overlay* const* list, const Table& table);

inline Layer& layer_of(const engram_layer* handle) { return *required("layer", handle).layer; }

/// Starts the device, so that a missing one is found before any file is read. NULL is the CPU.
std::shared_ptr<Backend> to_backend(const char* device);

/// From the fields that a layer's and a table's options have in common.
template <class Options>
TableOptions to_table_options(const Options& in, const char* placement) {
  return {.placement = placement == nullptr ? "auto" : placement,
          .shard_rank = in.shard_rank,
          .shard_count = in.shard_count == 0 ? 1 : in.shard_count,
          .cache_bytes = in.cache_bytes,
          .shared_name = text_or_empty(in.shared_table),
          .progress = {in.progress, in.progress_user}};
}

/// NULL gives the defaults.
LayerOptions to_layer_options(const engram_layer_options* given);

/// `how` was made from `given`.
engram_layer* new_layer(const LayerDescription& description, const LayerOptions& how,
                        const engram_layer_options* given);

struct BatchWithState {
  BatchArgs args;
  std::shared_ptr<State> state;
};

BatchWithState to_batch(const engram_batch* given);

/// Releases the owner when it ends. Null if there is none.
Buffer to_owner(engram_owner owner);

engram_table_stats to_stats(const Table& table);

}  // namespace engram
