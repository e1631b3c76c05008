// The order of the mixer's launches, and their arguments.
#include <utility>

#include "backends/cuda/common/launch_graph.hpp"
#include "backends/cuda/gemm/projection.hpp"
#include "backends/cuda/hash/hash.hpp"
#include "backends/cuda/mixer/kernels.hpp"
#include "base/error.hpp"
#include "formats/encoding.hpp"

namespace engram::cuda {
namespace {

/// The scratch of one call. See TailArgs for the meanings.
struct Arrays {
  SequencePlan* sequences;
  Verdict* verdicts;
  TokenPlan* tokens;
  Mark* marks;
  Gate* gates;
  float* saved_scales;
  int32_t* left_count;
  TokenPlan* left;
  uint8_t* rows;  // [tokens, embed_width], and after the projection the saved values
  uint8_t* projected;
  uint8_t* gemm_scratch;
};

/// The caller's dequantized rows as a table, with one row for each token.
RowArgs dense_row_args(const void* rows, int64_t tokens, int64_t width, DType dtype) {
  RowArgs args{.format = {plain_encoding(dtype), static_cast<int32_t>(width)},
               .view_rows = tokens,
               .gathered = true,
               .count = tokens,
               .dtype = dtype};
  args.planes[kCodes] = static_cast<const uint8_t*>(rows);
  args.strides[kCodes] = bytes_of(dtype, width);
  return args;
}

class CudaMixer final : public MixerKernels {
 public:
  CudaMixer(Device& device, const MixerSetup& setup)
      : device_(device),
        constants_(setup.constants),
        shape_(constants_.shape),
        hash_(static_cast<const CudaHash&>(*setup.hash).params()),
        gate_weight_(device.constant(constants_.gate_weight)),
        taps_(device.constant(constants_.taps)),
        projection_(device, setup),
        graph_(device) {
    if (!constants_.row_norm.empty() || constants_.weighs_value())
      bad_value("device: cuda does not run a layer with row_norm, value_norm or stream_offsets");
  }

  void plan(const MixerCall& call, Scratch& scratch) const override { carve(call.batch, scratch); }

  bool takes_codes(const RowFormat& format, int64_t tokens) const override {
    return format.encoding == Encoding::kFp8 && projection_.takes_fp8(tokens);
  }

  void forward(const MixerCall& call, const RowSource& source, const Activations& activations,
               Queue queue) const override {
    const Device::Scope scope(device_, queue);
    const Arrays arrays = arrays_of(call);
    const auto launches = [&](const Stream& stream) {
      const bool overlaps_gemm = fetch_and_project(call, arrays, source, stream);
      run_tail(call, arrays, activations, overlaps_gemm, stream);
    };
    const int64_t tokens = call.batch.tokens;
    const bool decodes = tokens <= call.batch.sequences && projection_.has_own_kernel(tokens);
    if (!decodes || device_.is_capturing(queue)) return launches(scope.stream());
    graph_.run(scope.stream(), launches);
  }

  void begin_prefetch(const MixerCall& given, const ArrayCopies& copies,
                      Queue queue) const override {
    const Device::Scope scope(device_, queue);
    cuda::begin_prefetch(check_args(given, arrays_of(given)), copies, scope.stream());
  }

  void project(const MixerCall& call, const RowSource& source, Queue queue) const override {
    const Device::Scope scope(device_, queue);
    fetch_and_project(call, arrays_of(call), source, scope.stream());
  }

  void finish(const MixerCall& call, const Activations& activations, Queue queue) const override {
    const Device::Scope scope(device_, queue);
    run_tail(call, arrays_of(call), activations, false, scope.stream());
  }

  void edit(const SlotEdit& edit, Scratch& scratch, Queue queue) const override {
    const Device::Scope scope(device_, queue);
    EditArgs args{edit.state, edit.count, edit.slots, edit.with, edit.faults.as<FaultRecord>()};
    switch (edit.kind) {
      case SlotEdit::Kind::kReset: return reset_slots(args, scope.stream());
      case SlotEdit::Kind::kRollback: return roll_slots_back(args, scope.stream());
      case SlotEdit::Kind::kFork:
        args.runs = scratch.device_array<int32_t>(edit.count);
        args.copies = scratch.device_array<uint8_t>(edit.count * edit.state.layout.bytes());
        return fork_slots(args, scope.stream());
    }
  }

 private:
  Arrays carve(const Batch& sizes, Scratch& scratch) const {
    const int64_t tokens = sizes.tokens;
    const int64_t gates = tokens * shape_.streams;
    const auto activations = [&](int64_t width) {
      return scratch.device_array<uint8_t>(bytes_of(constants_.dtype, tokens * width));
    };
    return {scratch.device_array<SequencePlan>(sizes.sequences + 1),
            scratch.device_array<Verdict>(sizes.sequences + 1),
            scratch.device_array<TokenPlan>(tokens),
            scratch.device_array<Mark>(gates),
            scratch.device(bytes_of(DType::kF32, 2 * gates)).as<Gate>(),
            scratch.device_array<float>(gates),
            scratch.device_array<int32_t>(1),
            scratch.device_array<TokenPlan>(tokens),
            activations(std::max<int64_t>(shape_.embed_width(), shape_.width)),
            activations(shape_.projected_width()),
            scratch.device_array<uint8_t>(projection_.scratch_bytes(tokens))};
  }

  Arrays arrays_of(const MixerCall& call) const {
    Scratch scratch = call.scratch;
    return carve(call.batch, scratch);
  }

  CheckArgs check_args(const MixerCall& call, const Arrays& arrays) const {
    return {call.batch, hash_, nullptr, arrays.sequences, call.faults.as<FaultRecord>()};
  }

  /// Returns what Projection::run() does.
  bool fetch_and_project(const MixerCall& call, const Arrays& arrays, const RowSource& source,
                         const Stream& stream) const {
    const int64_t tokens = call.batch.tokens;
    const DType dtype = constants_.dtype;
    FetchArgs args{check_args(call, arrays), arrays.tokens, arrays.marks, shape_.streams, 1};
    ProjectionInput input{arrays.rows, tokens, dtype};
    if (source.kind == RowSource::Kind::kDense) {
      const void* rows = source.dense.as<void>();
      args.rows = dense_row_args(rows, tokens, shape_.embed_width(), dtype);
      if (call.batch.mask || !all_aligned(kScratchAlignment, rows)) {
        args.rows.out = arrays.rows;
      } else {
        input.rows = rows;
      }
    } else {
      args.heads = shape_.heads();
      args.rows = row_args(source, tokens * args.heads, dtype, arrays.rows);
      args.check.failed = args.rows.failed;
      if (args.rows.overlay == nullptr && takes_codes(args.rows.format, tokens)) {
        args.rows.dtype = input.dtype = DType::kE4M3;
        input.scale = std::exchange(args.rows.format.scale, 1.0F);
      }
    }
    if (stream.overlaps) args.warming = projection_.warming(input);
    args.max_shared_carveout = projection_.uses_tma_pipeline(input);
    fetch(args, stream);
    return projection_.run(input, arrays.projected, arrays.gemm_scratch, plans_, stream);
  }

  void run_tail(const MixerCall& call, const Arrays& arrays, const Activations& activations,
                bool overlaps_gemm, const Stream& stream) const {
    const Batch& batch = call.batch;
    TailArgs args{.batch = batch,
                  .hash = hash_,
                  .dtype = constants_.dtype,
                  .streams = shape_.streams,
                  .width = shape_.width,
                  .taps = shape_.conv_kernel,
                  .dilation = shape_.dilation,
                  .history = shape_.conv_history(),
                  .epsilon = constants_.epsilon,
                  .conv_epsilon = constants_.conv_epsilon,
                  .gate_weight = static_cast<const float*>(gate_weight_.get()),
                  .tap_weights = static_cast<const float*>(taps_.get()),
                  .sequences = arrays.sequences,
                  .tokens = arrays.tokens,
                  .projected = arrays.projected,
                  .hidden = activations.hidden.as<void>(),
                  .out = activations.out.as<void>(),
                  .out_gates = activations.gates.as<float>(),
                  .faults = call.faults.as<FaultRecord>(),
                  .stamped = call.prefetched && batch.state,
                  .overlaps_gemm = overlaps_gemm,
                  .verdicts = arrays.verdicts,
                  .marks = arrays.marks,
                  .gates = arrays.gates,
                  .saved_values = arrays.rows,
                  .saved_scales = arrays.saved_scales,
                  .left_count = arrays.left_count,
                  .left = arrays.left};
    // Only the device knows the lengths. These counts nearly always mean one token each.
    if (batch.tokens <= batch.sequences && supports_step(args)) return step(args, stream);
    args.tile = sweep_tile(args, stream);
    gate(args, stream);
    if (args.tile > 0) sweep(args, stream);
    if (args.tile == 0 || args.taps > 0) convolve(args, stream);
  }

  Device& device_;
  const MixerConstants& constants_;
  const LayerShape& shape_;
  const HashParams& hash_;
  Buffer gate_weight_;
  Buffer taps_;
  Projection projection_;
  mutable MatmulPlans plans_;
  mutable LaunchGraph graph_;
};

}  // namespace

std::unique_ptr<MixerKernels> Device::new_mixer_kernels(const MixerSetup& setup) {
  return std::make_unique<CudaMixer>(*this, setup);
}

}  // namespace engram::cuda
