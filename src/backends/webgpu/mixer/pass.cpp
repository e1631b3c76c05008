// The order of the layer's kernels. Each call is one submission. Tokens go in chunks, small enough
// that a chunk of any array fits a binding.
#include "backends/webgpu/mixer/pass.hpp"

#include <algorithm>

#include "backends/webgpu/hash/slots.hpp"
#include "backends/webgpu/mixer/tail.hpp"
#include "backends/webgpu/table/lookup.hpp"

namespace engram::webgpu {
namespace {

constexpr int32_t kIdBytes = sizeof(int64_t);

class WebGpuPass final : public Pass {
 public:
  WebGpuPass(Memory& memory, const Weights& weights, Address faults)
      : memory_(memory),
        weights_(weights),
        device_(weights.device),
        layer_(weights.layer),
        faults_(faults),
        heads_(layer_.shape.heads()),
        row_bytes_(bytes_of(layer_.dtype, layer_.shape.embed_width())),
        chunk_(device_.fit("one token's rows or keys",
                           std::max({heads_ * kIdBytes, row_bytes_, Tail::entry_bytes(layer_),
                                     weights.projection.token_bytes()}))),
        plan_(memory, layer_, faults),
        tail_(memory, weights, plan_) {}

  void reserve(int64_t tokens, int64_t sequences, Queue /*queue*/) override {
    plan_.reserve(tokens, sequences);
    tail_.reserve(tokens);
    row_ids_.reserve(memory_, std::min(tokens, chunk_) * heads_ * kIdBytes);
    rows_.reserve(memory_, std::min(tokens, chunk_) * row_bytes_);
    projected_.resize(std::max<size_t>(projected_.size(), ceil_div(tokens, chunk_)));
    for_each_window(tokens, chunk_, [&](Window chunk) {
      projected(chunk).reserve(memory_, chunk.count * weights_.projection.token_bytes());
    });
  }

  void hash(const Batch& batch, Address row_ids, Queue /*queue*/) override {
    Commands commands(device_);
    plan_.check_batch(commands, batch, {});
    for_each_window(batch.tokens, chunk_, [&](Window chunk) {
      hash_chunk(commands, chunk, row_ids + chunk.first * heads_ * kIdBytes);
    });
    commands.submit();
  }

  void lookup(const RowRequest& request, int64_t count, Address out, Queue /*queue*/) override {
    Commands commands(device_);
    for_each_window(count, chunk_ * heads_, [&](Window rows) {
      look_up(commands, layer_, faults_, from_row(request, rows.first), rows,
              out + rows.first * (row_bytes_ / heads_));
    });
    commands.submit();
  }

  void project(const Batch& batch, const RowSource& source, Queue /*queue*/) override {
    Commands commands(device_);
    record_projection(commands, batch, source);
    commands.submit();
  }

  void finish(const Batch& batch, const Activations& activations, Queue /*queue*/) override {
    Commands commands(device_);
    plan_.check_unchanged(commands, batch);
    record_tail(commands, batch, activations);
    commands.submit();
  }

  void forward(const Batch& batch, const RowSource& source, const Activations& activations,
               Queue /*queue*/) override {
    Commands commands(device_);
    record_projection(commands, batch, source);
    record_tail(commands, batch, activations);
    commands.submit();
  }

  void reset(const SlotEdit& edit, Queue /*queue*/) override {
    Commands commands(device_);
    plan_.check_edit(commands, edit, {}, FaultKind::kNone);
    copy_slots(commands, plan_, edit.count, {edit.state}, {});
    commands.submit();
  }

  void fork(const SlotEdit& edit, Queue /*queue*/) override {
    const SlotLayout& layout = edit.state.layout;
    const Address copies = fork_sources_.reserve(memory_, edit.count * layout.bytes());
    const SlotRows scratch{{copies, layout.bytes(), edit.count, -1, layout}, true};
    Commands commands(device_);
    plan_.check_edit(commands, edit, edit.with, FaultKind::kTargetRepeated);
    copy_slots(commands, plan_, edit.count, scratch, {edit.state});
    copy_slots(commands, plan_, edit.count, {edit.state}, scratch);
    commands.submit();
  }

  void rollback(const SlotEdit& edit, Queue /*queue*/) override {
    Commands commands(device_);
    plan_.check_edit(commands, edit, {}, FaultKind::kSlotRepeated);
    Dispatch move = plan_.checking_kernel(commands, "mixer/rollback");
    move.bind("counts", edit.with, edit.count);
    for_each_state_window(commands, move, edit.state, [&] { move.run_threads(edit.count); });
    commands.submit();
  }

 private:
  Scratch& projected(Window chunk) { return projected_[chunk.first / chunk_]; }

  static RowRequest from_row(RowRequest request, int64_t first) {
    request.ids.data.offset += first * request.ids.element_bytes;
    return request;
  }

  void hash_chunk(Commands& commands, Window chunk, Address row_ids) const {
    Dispatch hash = plan_.kernel(commands, "hash/hash");
    weights_.multipliers.bind(hash, "multipliers", kIdBytes);
    weights_.heads.bind(hash, "heads", kIdBytes);
    weights_.token_map.bind(hash, "token_map", sizeof(int32_t));
    const int64_t eos = layer_.hash.eos;
    hash.bind("row_ids", IntArray{row_ids, kIdBytes}, chunk.count * heads_)
        .set("first_token", chunk.first)
        .set("heads_per_order", layer_.shape.heads_per_order)
        .set("eos", eos >= 0 && eos < layer_.hash.vocab_size ? eos : kNoToken)
        .set("fill", layer_.hash.fill)
        .set("mask_cuts_own_history", layer_.hash.mask_cuts_own_history)
        .run_threads(chunk.count * heads_);
  }

  Address fetch_chunk(Commands& commands, const RowSource& source, Window chunk) const {
    if (source.rows) return source.rows + chunk.first * row_bytes_;
    const Window rows{chunk.first * heads_, chunk.count * heads_};
    RowRequest request = from_row(source.request, rows.first);
    if (!request.ids && !request.gathered) {
      request.ids = {row_ids_.address(), kIdBytes};
      hash_chunk(commands, chunk, request.ids.data);
    }
    look_up(commands, layer_, faults_, request, rows, rows_.address());
    return rows_.address();
  }

  void record_projection(Commands& commands, const Batch& batch, const RowSource& source) {
    reserve(batch.tokens, batch.sequences, {});
    plan_.check_batch(commands, batch, source.request.failed);
    for_each_window(batch.tokens, chunk_, [&](Window chunk) {
      weights_.projection.run(commands, fetch_chunk(commands, source, chunk), chunk.count,
                              projected(chunk).address());
    });
  }

  void record_tail(Commands& commands, const Batch& batch, const Activations& activations) {
    for_each_window(batch.tokens, chunk_, [&](Window chunk) {
      tail_.gate(commands, chunk, projected(chunk).address(), activations);
    });
    tail_.add_memory(commands, batch, activations);
    if (batch.state) tail_.commit(commands, batch);
  }

  Memory& memory_;
  const Weights& weights_;
  Device& device_;
  const LayerConstants& layer_;
  Address faults_;
  int64_t heads_;
  int64_t row_bytes_;  // of one token's rows
  int64_t chunk_;      // tokens
  Plan plan_;
  Tail tail_;
  Scratch row_ids_;                 // of one chunk
  Scratch rows_;                    // of one chunk
  std::vector<Scratch> projected_;  // one for each chunk, kept from project() to finish()
  Scratch fork_sources_;
};

class WebGpuLayer final : public DeviceLayer {
 public:
  WebGpuLayer(Device& device, Memory& memory, const MixerSetup& setup)
      : memory_(memory),
        weights_(device, memory, setup),
        faults_(memory.allocate(sizeof(FaultWords))) {}  // WebGPU's buffers start as zeros

  std::unique_ptr<Pass> new_pass() override {
    return std::make_unique<WebGpuPass>(memory_, weights_, address_of(faults_));
  }

  Fault take_fault(Queue queue) override {
    const Device::Scope alone(weights_.device);  // no other thread's fault may come in between
    FaultWords words{};
    memory_.download(&words, address_of(faults_), sizeof(words), queue);
    if (words.is_set == 0) return {};
    memory_.zero(address_of(faults_), sizeof(words), queue);
    return {words.kind, words.index, load<int64_t>(&words.value), load<int64_t>(&words.limit)};
  }

 private:
  Memory& memory_;
  Weights weights_;
  Buffer faults_;
};

}  // namespace

std::unique_ptr<DeviceLayer> make_layer(Device& device, Memory& memory, const MixerSetup& setup) {
  return std::make_unique<WebGpuLayer>(device, memory, setup);
}

}  // namespace engram::webgpu
