// The order of the mixer's kernels. Each call is one submission. Tokens go in chunks, small enough
// that a chunk of any array fits a binding.
#include "backends/webgpu/mixer/mixer.hpp"

#include <algorithm>

#include "backends/webgpu/hash/hash.hpp"
#include "backends/webgpu/hash/slots.hpp"
#include "backends/webgpu/mixer/tail.hpp"
#include "backends/webgpu/table/lookup.hpp"
#include "backends/webgpu/transfers.hpp"

namespace engram::webgpu {
namespace {

/// One call, with its arrays.
class Run {
 public:
  Run(const Weights& weights, const WebGpuHash& hash, const MixerCall& call, Scratch& scratch)
      : weights_(weights),
        hash_(hash),
        batch_(call.batch),
        heads_(weights.layer.shape.heads()),
        row_bytes_(bytes_of(weights.layer.dtype, weights.layer.shape.embed_width())),
        chunk_(weights.device.fit(
            "one token's rows or keys",
            std::max({heads_ * kIdBytes, row_bytes_, Tail::entry_bytes(weights.layer),
                      weights.projection.token_bytes()}))),
        plan_(hash.description(), batch_.tokens, batch_.sequences, call.faults, scratch),
        tail_(weights, plan_, batch_.tokens, scratch),
        row_ids_(scratch.device(std::min(batch_.tokens, chunk_) * heads_ * kIdBytes)),
        rows_(scratch.device(std::min(batch_.tokens, chunk_) * row_bytes_)) {
    for_each_window(batch_.tokens, chunk_, [&](Window chunk) {
      projected_.push_back(scratch.device(chunk.count * weights.projection.token_bytes()));
    });
  }

  const Plan& plan() const { return plan_; }

  void project(Commands& commands, const RowSource& source) const {
    for_each_window(batch_.tokens, chunk_, [&](Window chunk) {
      const Address inputs = normalize(commands, fetch(commands, source, chunk), chunk.count);
      weights_.projection.run(commands, inputs, chunk.count, projected(chunk));
    });
  }

  void finish(Commands& commands, const Activations& activations) const {
    for_each_window(batch_.tokens, chunk_, [&](Window chunk) {
      tail_.gate(commands, chunk, projected(chunk), activations);
    });
    tail_.add_memory(commands, batch_, activations);
    if (batch_.state) tail_.commit(commands, batch_);
  }

 private:
  Address projected(Window chunk) const { return projected_[chunk.first / chunk_]; }

  Address fetch(Commands& commands, RowSource source, Window chunk) const {
    if (source.kind == RowSource::Kind::kDense) return source.dense + chunk.first * row_bytes_;
    const Window rows{chunk.first * heads_, chunk.count * heads_};
    if (source.kind == RowSource::Kind::kHashed) {
      hash_.hash(commands, plan_, chunk, row_ids_);
      source.kind = RowSource::Kind::kById;
      source.ids = {row_ids_, kIdBytes};
    } else {
      source.ids.data.offset += rows.first * source.ids.element_bytes;
    }
    look_up(commands, {source, rows.count, weights_.layer.dtype, rows_}, rows);
    return rows_;
  }

  /// Gives the projection's inputs: `rows`, or their norms.
  Address normalize(Commands& commands, Address rows, int64_t tokens) const {
    const MixerConstants& layer = weights_.layer;
    if (layer.row_norm.empty()) return rows;
    const int64_t width = layer.shape.row_width;
    Dispatch kernel =
        commands.kernel("mixer/normalize_rows",
                        {dtype_choice(layer.dtype), access_choice(layer.dtype, width, {rows}),
                         threads_choice(width, "128")});
    weights_.row_norm.bind(kernel, "weight");
    kernel.bind("rows", rows, tokens * row_bytes_)
        .bind("out", rows_, tokens * row_bytes_)
        .set("heads", heads_)
        .set("width", width)
        .set_float("epsilon", layer.epsilon)
        .run_groups(tokens * heads_);
    return rows_;
  }

  const Weights& weights_;
  const WebGpuHash& hash_;
  const Batch& batch_;
  int64_t heads_;
  int64_t row_bytes_;  // of one token's rows
  int64_t chunk_;      // tokens
  Plan plan_;
  Tail tail_;
  Address row_ids_;                 // of one chunk
  Address rows_;                    // of one chunk
  std::vector<Address> projected_;  // one for each chunk, kept from project() to finish()
};

class WebGpuMixer final : public MixerKernels {
 public:
  WebGpuMixer(Device& device, Memory& memory, const MixerSetup& setup)
      : weights_(device, memory, setup), hash_(static_cast<const WebGpuHash&>(*setup.hash)) {}

  void plan(const MixerCall& call, Scratch& scratch) const override {
    const Run run(weights_, hash_, call, scratch);
  }

  void forward(const MixerCall& call, const RowSource& source, const Activations& activations,
               Queue /*queue*/) const override {
    submit(call, [&](Commands& commands, const Run& run) {
      run.plan().check_batch(commands, call.batch);
      run.project(commands, source);
      run.finish(commands, activations);
    });
  }

  /// The plan is all that later kernels know of the batch. The copies serve a table that gathers,
  /// whose hash is a call of its own.
  void begin_prefetch(const MixerCall& given, const ArrayCopies& copies,
                      Queue /*queue*/) const override {
    submit(given, [&](Commands& commands, const Run& run) {
      run.plan().check_batch(commands, given.batch);
      for (const ArrayCopy& copy : copies) copy_bytes(commands, copy.to, copy.from, copy.bytes);
    });
  }

  void project(const MixerCall& call, const RowSource& source, Queue /*queue*/) const override {
    submit(call, [&](Commands& commands, const Run& run) { run.project(commands, source); });
  }

  void finish(const MixerCall& call, const Activations& activations,
              Queue /*queue*/) const override {
    submit(call, [&](Commands& commands, const Run& run) {
      run.plan().check_unchanged(commands, call.batch);
      run.finish(commands, activations);
    });
  }

  void edit(const SlotEdit& edit, Scratch& scratch, Queue /*queue*/) const override {
    const Plan plan(hash_.description(), 0, edit.count, edit.faults, scratch);
    const SlotLayout& layout = edit.state.layout;
    const bool forks = edit.kind == SlotEdit::Kind::kFork;
    const SlotRows copies{{scratch.device(forks ? edit.count * layout.bytes() : 0), layout.bytes(),
                           edit.count, -1, layout},
                          true};
    Commands commands(weights_.device);
    switch (edit.kind) {
      case SlotEdit::Kind::kReset:
        plan.check_edit(commands, edit, {}, FaultKind::kNone);
        copy_slots(commands, plan, edit.count, {edit.state}, {});
        break;
      case SlotEdit::Kind::kFork:
        plan.check_edit(commands, edit, edit.with, FaultKind::kTargetRepeated);
        copy_slots(commands, plan, edit.count, copies, {edit.state});
        copy_slots(commands, plan, edit.count, {edit.state}, copies);
        break;
      case SlotEdit::Kind::kRollback: {
        plan.check_edit(commands, edit, {}, FaultKind::kSlotRepeated);
        Dispatch move = plan.checking_kernel(commands, "mixer/rollback");
        move.bind("counts", edit.with, edit.count);
        for_each_state_window(commands, move, edit.state, [&] { move.run_threads(edit.count); });
      }
    }
    commands.submit();
  }

 private:
  void submit(const MixerCall& call, FunctionRef<void(Commands&, const Run&)> record) const {
    Scratch scratch = call.scratch;
    const Run run(weights_, hash_, call, scratch);
    Commands commands(weights_.device);
    record(commands, run);
    commands.submit();
  }

  Weights weights_;
  const WebGpuHash& hash_;
};

}  // namespace

std::unique_ptr<MixerKernels> new_mixer(Device& device, Memory& memory, const MixerSetup& setup) {
  return std::make_unique<WebGpuMixer>(device, memory, setup);
}

}  // namespace engram::webgpu
