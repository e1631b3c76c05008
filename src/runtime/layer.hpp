#pragma once

#include <atomic>

#include "runtime/workspace.hpp"

namespace engram {

class State;

struct LayerOptions {
  std::shared_ptr<Backend> backend;
  DType dtype = DType::kNone;  // kNone: the checkpoint's
  bool fp8_projection = false;
  int threads = 0;  // 0 follows default_threads()
  TableOptions table;
};

/// A layer on one device. It lives in a shared_ptr, and any thread may use it.
class Layer : public std::enable_shared_from_this<Layer> {
 public:
  /// `description` is valid.
  Layer(const LayerDescription& description, const LayerOptions& options);

  /// What does not change after loading, beside the constants.
  struct Facts {
    std::string family;
    int32_t layer;
    std::string device;
    std::string table_format;
    int64_t table_bytes;
    uint64_t fingerprint;  // tells saved state of this layer from another's
  };

  const Facts& facts() const { return facts_; }
  const LayerConstants& constants() const { return constants_; }
  Backend& backend() const { return *backend_; }
  Table& table() const { return *table_; }

  void set_threads(int threads);
  Queue queue(engram_stream stream) const;

  /// A workspace of this layer for one call.
  class Lease : public WorkspacePool::Lease {
   public:
    Lease(Layer& layer, engram_stream stream);
    Gatherer& gatherer() const;

    /// Delivers the outputs. If that waits for the device anyway, a queued read that set the
    /// request's `failed` flag is thrown now, and not left for check().
    void finish(Address failed) const;

   private:
    Table& table_;
    Memory& device_;
  };

  /// Throws if the call would have to fetch rows that another share holds.
  void expect_all_rows(const BatchArgs& batch) const;

  void reserve(int64_t tokens, int64_t sequences);
  void forward(const BatchArgs& batch, State* state, const ActivationArgs& activations,
               engram_stream stream);
  void row_ids(const BatchArgs& batch, State* state, const Tensor& out, engram_stream stream);
  void lookup(const Tensor& row_ids, const Tensor& out, engram_stream stream);
  void check(engram_stream stream);

 private:
  // Each member may refer to those above it.
  std::shared_ptr<Backend> backend_;
  std::atomic<int> threads_;
  LayerConstants constants_;
  Facts facts_;
  std::unique_ptr<DeviceLayer> device_layer_;
  std::unique_ptr<Table> table_;
  WorkspacePool workspaces_;
};

}  // namespace engram
