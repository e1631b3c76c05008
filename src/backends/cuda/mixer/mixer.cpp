// The order of the mixer's launches, and their arguments.
#include <utility>

#include "backends/cuda/common/launch_graph.hpp"
#include "backends/cuda/gemm/projection.hpp"
#include "backends/cuda/hash/hash.hpp"
#include "backends/cuda/mixer/kernels.hpp"
#include "formats/encoding.hpp"

namespace engram::cuda {
namespace {

/// The scratch of one call. See TailArgs for the meanings.
struct Arrays {
  SequencePlan* sequences;
  Verdict* verdicts;
  TokenPlan* tokens;
  Mark* marks;
  uint32_t* tickets;
  float* token_scales;
  float4* tile_sums;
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
        row_norm_(device.constant(constants_.row_norm)),
        value_weight_(device.constant(weighing(constants_.value_norm, shape_.width, 1))),
        offsets_(device.constant(weighing(constants_.stream_offsets, shape_.channels(), 0))),
        projection_(device, setup),
        graph_(device) {}

  void plan(const MixerCall& call, Scratch& scratch) const override { carve(call.batch, scratch); }

  bool takes_codes(const RowFormat& format, int64_t tokens) const override {
    if (row_norm_) return false;
    if (format.encoding == Encoding::kFp8) return projection_.takes_fp8(tokens);
    return projection_.takes_folded_rows() && folds(format, shape_.heads());
  }

  void reserve(int64_t tokens) const override { projection_.reserve(tokens); }

  void forward(const MixerCall& call, const RowSource& source, const Activations& activations,
               Queue queue) const override {
    const Device::Scope scope(device_, queue);
    const Arrays arrays = arrays_of(call);
    const auto launches = [&](const Stream& stream) {
      const ProjectionInput input = fetch_rows(call, arrays, source, stream);
      TailArgs tail = tail_args(call, arrays, activations);
      if (tail.taps > 0 && !steps(tail) && tail.is_wide() && projection_.sums_gates(input)) {
        const GateSumming gates{tail.hidden, tail.gate_weight, tail.streams, tail.width,
                                arrays.tile_sums};
        tail.stream_tiles = projection_.run_summing(input, gates, arrays.projected, stream);
      } else {
        tail.overlaps_gemm = projection_.run(input, arrays.projected, arrays.gemm_scratch, stream);
      }
      run_tail(tail, stream);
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
    const Arrays arrays = arrays_of(call);
    projection_.run(fetch_rows(call, arrays, source, scope.stream()), arrays.projected,
                    arrays.gemm_scratch, scope.stream());
  }

  void finish(const MixerCall& call, const Activations& activations, Queue queue) const override {
    const Device::Scope scope(device_, queue);
    run_tail(tail_args(call, arrays_of(call), activations), scope.stream());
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
  /// Term::kWeighted has both of its arrays, though a layer may have only one.
  std::vector<float> weighing(const std::vector<float>& given, int64_t size, float absent) const {
    return given.empty() && constants_.weighs_value() ? std::vector(size, absent) : given;
  }

  Arrays carve(const Batch& sizes, Scratch& scratch) const {
    const int64_t tokens = sizes.tokens;
    const int64_t gates = tokens * shape_.streams;
    const bool may_sum = shape_.conv_kernel > 0 && projection_.may_sum_gates(tokens);
    const int64_t tiles =
        may_sum ? (shape_.streams + 1) * GateSumming::most_tiles(shape_.width) : 0;
    const auto activations = [&](int64_t width) {
      return scratch.device_array<uint8_t>(bytes_of(constants_.dtype, tokens * width));
    };
    return {scratch.device_array<SequencePlan>(sizes.sequences + 1),
            scratch.device_array<Verdict>(sizes.sequences + 1),
            scratch.device_array<TokenPlan>(tokens),
            scratch.device_array<Mark>(gates),
            scratch.device_array<uint32_t>(1),
            scratch.device_array<float>(tokens),
            scratch.device_array<float4>(tiles * tokens),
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

  /// Makes the fetch write FP8 for the GEMM, if these rows allow it.
  static void pass_codes(FetchArgs& args, ProjectionInput& input, float* token_scales) {
    if (args.rows.overlay != nullptr) return;
    if (args.rows.format.encoding == Encoding::kFp8) {
      input.scale = std::exchange(args.rows.format.scale, 1.0F);
    } else if (supports_folding(args.rows, args.heads)) {
      input.scales = args.token_scales = token_scales;
    } else {
      return;
    }
    args.rows.dtype = input.dtype = DType::kE4M3;
  }

  ProjectionInput fetch_rows(const MixerCall& call, const Arrays& arrays, const RowSource& source,
                             const Stream& stream) const {
    const int64_t tokens = call.batch.tokens;
    const DType dtype = constants_.dtype;
    FetchArgs args{check_args(call, arrays), arrays.tokens,  arrays.marks,
                   arrays.tickets,           shape_.streams, 1};
    args.norm = {static_cast<const float*>(row_norm_.get()), shape_.heads(), shape_.row_width,
                 constants_.epsilon};
    ProjectionInput input{arrays.rows, tokens, dtype};
    if (source.kind == RowSource::Kind::kDense) {
      const void* rows = source.dense.as<void>();
      args.rows = dense_row_args(rows, tokens, shape_.embed_width(), dtype);
      if (call.batch.mask || call.batch.skipped_count > 0 || row_norm_ ||
          !all_aligned(kScratchAlignment, rows)) {
        args.rows.out = arrays.rows;
      } else {
        input.rows = rows;
      }
    } else {
      args.heads = shape_.heads();
      args.rows = row_args(source, tokens * args.heads, dtype, arrays.rows);
      args.check.failed = args.rows.failed;
      if (takes_codes(args.rows.format, tokens)) pass_codes(args, input, arrays.token_scales);
    }
    if (stream.overlaps) args.warming = projection_.warming(input);
    args.max_shared_carveout = projection_.uses_tma_pipeline(input);
    fetch(args, stream);
    return input;
  }

  TailArgs tail_args(const MixerCall& call, const Arrays& arrays,
                     const Activations& activations) const {
    const Batch& batch = call.batch;
    return {.batch = batch,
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
            .value_weight = static_cast<const float*>(value_weight_.get()),
            .offsets = static_cast<const float*>(offsets_.get()),
            .normalizes_value = !constants_.value_norm.empty(),
            .sequences = arrays.sequences,
            .tokens = arrays.tokens,
            .projected = arrays.projected,
            .hidden = activations.hidden.as<void>(),
            .out = activations.out.as<void>(),
            .out_gates = activations.gates.as<float>(),
            .faults = call.faults.as<FaultRecord>(),
            .stamped = call.prefetched && batch.state,
            .tile_sums = arrays.tile_sums,
            .verdicts = arrays.verdicts,
            .marks = arrays.marks,
            .tickets = arrays.tickets,
            .gates = arrays.gates,
            .saved_values = arrays.rows,
            .saved_scales = arrays.saved_scales,
            .left_count = arrays.left_count,
            .left = arrays.left};
  }

  /// Only the device knows the lengths. These counts nearly always mean one token each.
  static bool steps(const TailArgs& args) {
    return args.batch.tokens <= args.batch.sequences && supports_step(args);
  }

  static void run_tail(TailArgs args, const Stream& stream) {
    if (supports_add_term(args)) {
      if (args.stamped) gate(args, false, stream);
      return add_term(args, stream);
    }
    if (steps(args)) return step(args, stream);
    args.tile = sweep_tile(args, stream);
    gate(args, args.tile == 0 || args.stream_tiles > 0, stream);
    if (args.tile > 0) sweep(args, stream);
    convolve(args, stream);
  }

  Device& device_;
  const MixerConstants& constants_;
  const LayerShape& shape_;
  const HashParams& hash_;
  Buffer gate_weight_;
  Buffer taps_;
  Buffer row_norm_;
  Buffer value_weight_;
  Buffer offsets_;
  Projection projection_;
  mutable LaunchGraph graph_;
};

}  // namespace

std::unique_ptr<MixerKernels> Device::new_mixer_kernels(const MixerSetup& setup) {
  return std::make_unique<CudaMixer>(*this, setup);
}

}  // namespace engram::cuda
