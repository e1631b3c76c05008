#pragma once

#include "description/layer.hpp"
#include "mixer/state.hpp"
#include "table/table.hpp"

namespace engram {

struct LayerOptions {
  std::shared_ptr<Backend> backend;
  MixerOptions mixer;  // a dtype of kNone is the checkpoint's
  int threads = 0;     // 0 follows default_threads()
  TableOptions table;
  std::vector<Overlay> overlays;
  Buffer table_owner;                  // keeps a borrowed table alive, if the caller gave one
  std::shared_ptr<Table> given_table;  // in place of the description's, and of `table`
};

/// The arrays of engram_activations.
struct ActivationArgs {
  Tensor hidden;
  Tensor out;
  Tensor gates;
};

/// A hasher, a table and a mixer on one device. It lives in a shared_ptr, and any thread may use
/// it.
class Layer : public std::enable_shared_from_this<Layer> {
 public:
  /// `description` is valid.
  Layer(const LayerDescription& description, const LayerOptions& options);

  const std::string& family() const { return family_; }
  int32_t number() const { return number_; }

  Context& context() const { return hasher_->context(); }
  const std::shared_ptr<Hasher>& hasher() const { return hasher_; }
  const std::shared_ptr<Mixer>& mixer() const { return mixer_; }
  const std::shared_ptr<Table>& table() const { return table_; }
  const Reservation& reservation() const { return reservation_; }

  /// Throws for a state of another layer. Absent without one.
  StateView view_of(const State* state) const;

  /// For calls of up to this size; see Reservation.
  int64_t workspace_bytes(int64_t tokens, int64_t sequences) const;
  void reserve(int64_t tokens, int64_t sequences, const Tensor& buffer, Buffer owner);

  void forward(const BatchArgs& batch, std::shared_ptr<State> state,
               const ActivationArgs& activations, engram_stream stream);
  void row_ids(const BatchArgs& batch, const std::shared_ptr<State>& state, const Tensor& out,
               engram_stream stream);
  void advise(const BatchArgs& args, const std::shared_ptr<State>& state, engram_stream stream);

 private:
  std::string family_;
  int32_t number_;
  std::shared_ptr<Hasher> hasher_;
  std::shared_ptr<Mixer> mixer_;
  std::shared_ptr<Table> table_;
  Reservation reservation_;
};

}  // namespace engram
