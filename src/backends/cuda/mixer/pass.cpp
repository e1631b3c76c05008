#include "backends/cuda/mixer/pass.hpp"

#include <utility>

namespace engram::cuda {
namespace {

constexpr int64_t kAlignment = 256;

TableArgs table_of(const RowView& view) {
  TableArgs table{view.format, {}, {}, view.first_row, view.rows};
  for (int p = 0; p < kPlanes && view.rows > 0; ++p) {
    table.planes[p] = view.shards[0][p].as<const uint8_t>();
    table.strides[p] = view.strides[p];
  }
  return table;
}

}  // namespace

CudaPass::CudaPass(const Weights& weights)
    : weights_(weights),
      device_(weights.device),
      shape_(weights.layer.shape),
      dtype_(weights.layer.dtype) {}

int64_t CudaPass::lay_out(uintptr_t base, int64_t tokens, int64_t sequences, Arrays& arrays) const {
  uintptr_t next = base;
  const auto place = [&]<class T>(T*& array, int64_t bytes) {
    array = reinterpret_cast<T*>(next);
    next += round_up(bytes, kAlignment);
  };
  const int64_t gates = tokens * shape_.streams;
  place(arrays.sequences, sequences * sizeof(SequencePlan));
  place(arrays.runs, bytes_of(DType::kI32, sequences));
  place(arrays.tokens, tokens * sizeof(TokenPlan));
  place(arrays.marks, gates * sizeof(Mark));
  place(arrays.gates, bytes_of(DType::kF32, 2 * gates));
  place(arrays.saved_scales, bytes_of(DType::kF32, gates));
  place(arrays.left_count, bytes_of(DType::kI32));
  place(arrays.left, tokens * sizeof(TokenPlan));
  place(arrays.rows,
        bytes_of(dtype_, tokens * std::max<int64_t>(shape_.embed_width(), shape_.width)));
  place(arrays.projected, bytes_of(dtype_, tokens * shape_.projected_width()));
  place(arrays.projection_scratch, weights_.projection.scratch_bytes(tokens));
  return static_cast<int64_t>(next - base);
}

void CudaPass::reserve(int64_t tokens, int64_t sequences, Queue /*queue*/) {
  if (tokens <= tokens_ && sequences <= sequences_) return;
  // Nothing counts as reserved while the allocation may still fail.
  tokens = std::max(tokens, std::exchange(tokens_, 0));
  sequences = std::max(sequences, std::exchange(sequences_, 0));
  const Address base = scratch_.reserve(device_, lay_out(0, tokens, sequences, arrays_));
  lay_out(reinterpret_cast<uintptr_t>(base.as<void>()), tokens, sequences, arrays_);
  tokens_ = tokens;
  sequences_ = sequences;
}

FetchArgs CudaPass::fetch_args(const Batch& batch, const RowRequest& request) const {
  FetchArgs args{};
  args.check = {batch, weights_.hash, request.failed.as<const uint32_t>(), arrays_.sequences,
                static_cast<Fault*>(weights_.fault.get())};
  if (request.view != nullptr) args.table = table_of(*request.view);
  args.heads = 1;
  args.ids = request.ids;
  args.gathered = request.gathered;
  args.dtype = dtype_;
  return args;
}

void CudaPass::hash(const Batch& batch, Address row_ids, Queue queue) {
  const Device::Scope scope(device_, queue);
  reserve(batch.tokens, batch.sequences, queue);
  const FetchArgs args = fetch_args(batch, {});
  fetch(args, scope.stream());
  hash_tokens(args.check, row_ids.as<int64_t>(), scope.stream());
}

void CudaPass::lookup(const RowRequest& request, int64_t count, Address out, Queue queue) {
  const Device::Scope scope(device_, queue);
  FetchArgs args = fetch_args({}, request);
  args.count = count;
  args.table_rows = weights_.layer.table_rows;
  args.out = out.as<void>();
  fetch(args, scope.stream());
}

void CudaPass::note_slots(const Batch& batch, Queue queue) {
  if (!batch.state) return;
  const Device::Scope scope(device_, queue);
  reserve(batch.tokens, batch.sequences, queue);
  stamp_slots(fetch_args(batch, {}).check, scope.stream());
  stamped_ = true;
}

void CudaPass::project(const Batch& batch, const RowSource& source, Queue queue) {
  fetch_and_project(batch, source, queue);
}

void CudaPass::finish(const Batch& batch, const Activations& activations, Queue queue) {
  run_tail(batch, activations, false, queue);
}

void CudaPass::forward(const Batch& batch, const RowSource& source, const Activations& activations,
                       Queue queue) {
  stamped_ = false;
  run_tail(batch, activations, fetch_and_project(batch, source, queue), queue);
}

bool CudaPass::fetch_and_project(const Batch& batch, const RowSource& source, Queue queue) {
  const Device::Scope scope(device_, queue);
  reserve(batch.tokens, batch.sequences, queue);
  const Projection& projection = weights_.projection;
  FetchArgs args = fetch_args(batch, source.request);
  args.tokens = arrays_.tokens;
  args.marks = arrays_.marks;
  args.streams = shape_.streams;
  ProjectionInput input{arrays_.rows, batch.tokens, dtype_};
  if (source.rows) {
    args.count = batch.tokens;
    if (all_aligned(kAlignment, source.rows.as<void>())) {
      input.rows = source.rows.as<void>();
    } else {
      const Shape all{batch.tokens * shape_.embed_width()};
      device_.copy(Tensor::dense({arrays_.rows}, dtype_, all),
                   Tensor::dense(source.rows, dtype_, all), queue);
    }
  } else {
    args.heads = shape_.heads();
    args.count = batch.tokens * args.heads;
    args.out = arrays_.rows;
    if (args.table.format.encoding == Encoding::kFp8 && projection.takes_fp8(batch.tokens)) {
      args.dtype = input.dtype = DType::kE4M3;
      input.scale = std::exchange(args.table.format.scale, 1.0F);
    }
  }
  if (scope.stream().overlaps) args.warming = projection.warming(input);
  args.max_shared_carveout = projection.uses_tma_pipeline(input);
  fetch(args, scope.stream());
  return projection.run(input, arrays_.projected, arrays_.projection_scratch, plans_,
                        scope.stream());
}

void CudaPass::run_tail(const Batch& batch, const Activations& activations, bool early,
                        Queue queue) {
  const Device::Scope scope(device_, queue);
  TailArgs args{.batch = batch,
                .hash = weights_.hash,
                .dtype = dtype_,
                .streams = shape_.streams,
                .width = shape_.width,
                .taps = shape_.conv_kernel,
                .dilation = shape_.dilation,
                .history = shape_.conv_history(),
                .epsilon = weights_.layer.epsilon,
                .conv_epsilon = weights_.layer.conv_epsilon,
                .gate_weight = static_cast<const float*>(weights_.gate_weight.get()),
                .tap_weights = static_cast<const float*>(weights_.taps.get()),
                .sequences = arrays_.sequences,
                .tokens = arrays_.tokens,
                .projected = arrays_.projected,
                .hidden = activations.hidden.as<void>(),
                .out = activations.out.as<void>(),
                .out_gates = activations.gates.as<float>(),
                .fault = static_cast<Fault*>(weights_.fault.get()),
                .stamped = stamped_ && batch.state,
                .early = early,
                .runs = arrays_.runs,
                .marks = arrays_.marks,
                .gates = arrays_.gates,
                .saved_values = arrays_.rows,
                .saved_scales = arrays_.saved_scales,
                .left_count = arrays_.left_count,
                .left = arrays_.left};
  // Only the device knows the lengths. These counts nearly always mean one token each.
  if (batch.tokens <= batch.sequences && can_step(args)) return step(args, scope.stream());
  args.tile = sweep_tile(args, scope.stream());
  gate(args, scope.stream());
  if (args.tile > 0) sweep(args, scope.stream());
  if (args.tile == 0 || args.taps > 0) convolve(args, scope.stream());
}

EditArgs CudaPass::edit_args(const SlotEdit& edit) const {
  return {edit.state, edit.count, edit.slots, edit.with, static_cast<Fault*>(weights_.fault.get())};
}

void CudaPass::reset(const SlotEdit& edit, Queue queue) {
  const Device::Scope scope(device_, queue);
  reset_slots(edit_args(edit), scope.stream());
}

void CudaPass::fork(const SlotEdit& edit, Queue queue) {
  const Device::Scope scope(device_, queue);
  const int64_t copies = edit.count * edit.state.layout.bytes();
  const Address base = fork_scratch_.reserve(device_, copies + bytes_of(DType::kI32, edit.count));
  EditArgs args = edit_args(edit);
  args.copies = base.as<uint8_t>();
  args.runs = (base + copies).as<int32_t>();
  fork_slots(args, scope.stream());
}

void CudaPass::rollback(const SlotEdit& edit, Queue queue) {
  const Device::Scope scope(device_, queue);
  roll_slots_back(edit_args(edit), scope.stream());
}

}  // namespace engram::cuda
