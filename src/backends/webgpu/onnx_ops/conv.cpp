#include <algorithm>
#include <numeric>

#include "backends/webgpu/onnx_ops/operators.hpp"
#include "base/error.hpp"

namespace engram::webgpu {
namespace {

/// The shaders count the input's elements in 32 bits, and a channel's with a sign.
constexpr int64_t kMaxInputs = std::numeric_limits<uint32_t>::max();
constexpr int64_t kMaxTokens = std::numeric_limits<int32_t>::max();

struct Convolution {
  const Device& device;
  const CheckedSpans& spans;
  const ConvOp& op;

  Dispatch kernel(std::string_view name, Choice access) const {
    return spans.kernel(name, {dtype_choice(op.dtype), access})
        .set("channels", op.channels)
        .set("input_width", op.input_width())
        .set("history", op.history())
        .set("state_channels_last", op.state_channels_last);
  }

  /// Binds the window of an array whose items have `elements` each.
  void bind(Dispatch& dispatch, std::string_view name, Address array, int64_t elements,
            Window items) const {
    const int64_t bytes = bytes_of(op.dtype, elements);
    dispatch.bind(name, array + items.first * bytes, items.count * bytes);
  }

  /// Calls `run` for each window of the sequences, whose states have `entries` for each channel.
  template <class Run>
  void for_each_sequences(Dispatch& dispatch, Address past, int64_t entries, const Run& run) const {
    const int64_t elements = op.channels * entries;
    const int64_t size = device.fit("one sequence's state", bytes_of(op.dtype, elements));
    for_each_window(op.spans.sequences, size, [&](Window sequences) {
      bind(dispatch, "past", past, elements, sequences);
      dispatch.set("first_sequence", sequences.first).set("window_sequences", sequences.count);
      run(sequences);
    });
  }

  /// A row is a token's channels, or with channels first, a channel's tokens.
  void write_output() const {
    const bool last = op.channels_last;
    const int64_t width = last ? op.channels : op.spans.tokens / op.spans.sequences;
    const int64_t stride = width + op.skipped_channels;  // of the input's rows
    const int64_t rows = op.spans.tokens * op.channels / width;
    Dispatch conv = kernel(last ? "onnx_ops/conv_channels_last" : "onnx_ops/conv_channels_first",
                           access_choice(op.dtype, std::gcd(width, stride), {op.input, op.output}));
    bind(conv, "weight", op.weight, op.kernel, {0, op.channels});
    bind(conv, "bias", op.bias, 1, {0, op.channels});
    conv.set("taps", op.kernel).set("dilation", op.dilation).set("activates", op.silu);

    const int64_t reach = last ? std::min(op.reach(), rows - 1) : 0;
    const int64_t fitting =
        device.fit("input: what one output reads", bytes_of(op.dtype, stride), reach + 1);
    for_each_window(rows, rows <= fitting ? rows : fitting - reach, [&](Window out) {
      const int64_t before = std::min(reach, out.first);
      const Window inputs{(out.first - before) * stride,
                          (out.count + before) * stride - op.skipped_channels};
      bind(conv, "samples", op.input, 1, inputs);
      bind(conv, "result", op.output, width, out);
      conv.set("first_input", inputs.first).set("first_row", out.first);
      for_each_sequences(conv, op.past, op.past ? op.history() : 0,
                         [&](Window) { conv.run_threads(out.count * quads_of(width)); });
    });
  }

  /// `capacity` is 0 but for state_update, and `unseen` 0 but for an earlier state.
  void write_state(Address present, Address past, int64_t capacity, int32_t unseen = 0) const {
    const int64_t entries = capacity > 0 ? capacity : op.history();
    const bool in_place = past.base == present.base && past.offset == present.offset;
    const int64_t thread_entries = in_place ? entries : 1;
    Dispatch state = kernel("onnx_ops/conv_state", access_choice(op.dtype, op.channels, {present}));
    state.bind("capture_count", op.capture_count, op.spans.sequences)
        .set("capacity", capacity)
        .set("unseen", unseen)
        .set("state_channels_last", op.state_channels_last || capacity > 0)
        .set("channels_last", op.channels_last)
        .set("entries", entries)
        .set("thread_entries", thread_entries);
    const int64_t size = device.fit("input", bytes_of(op.dtype));
    const int64_t elements = op.spans.tokens * op.input_width() - op.skipped_channels;
    for_each_window(std::max<int64_t>(elements, 0), size, [&](Window inputs) {
      bind(state, "samples", op.input, 1, inputs);
      state.set("first_input", inputs.first).set("window_inputs", inputs.count);
      for_each_sequences(state, past, entries, [&](Window sequences) {
        bind(state, "present", present, op.channels * entries, sequences);
        state.run_threads(sequences.count * quads_of(op.channels) * (entries / thread_entries));
      });
    });
  }
};

}  // namespace

void WebGpuOperators::conv(const ConvOp& op, const OperatorRun& run) const {
  if (op.spans.tokens > kMaxTokens || op.spans.tokens * op.input_width() > kMaxInputs) {
    bad_value("input: WebGPU convolves at most {} tokens and {} elements, but these are {} of {}",
              kMaxTokens, kMaxInputs, op.spans.tokens, op.input_width());
  }
  Commands commands(device_);
  const CheckedSpans spans(commands, op.spans, run);
  const Convolution conv{device_, spans, op};
  if (op.spans.tokens > 0) conv.write_output();
  if (op.state_update) conv.write_state(op.state_update, {}, op.capacity);
  for (int32_t slot = 0; slot < op.earlier_states; ++slot) {
    conv.write_state(op.earlier + bytes_of(op.dtype, slot * op.state_elements()), op.past, 0,
                     op.earlier_states - slot);
  }
  if (op.present) conv.write_state(op.present, op.past, 0);  // last: it may overwrite the past
  commands.submit();
}

}  // namespace engram::webgpu
