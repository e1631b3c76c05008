#include "onnx_ops/launch.hpp"

#include <map>

#include "base/error.hpp"
#include "base/fork.hpp"
#include "base/overlap.hpp"
#include "base/threads.hpp"

namespace engram {
namespace {

Backend& choose_backend(std::initializer_list<OperatorInput> inputs, const OperatorCall& call) {
  if (call.device != nullptr) return call.backend_named(call.device);
  Place place;
  for (const OperatorInput& input : inputs) {
    if (place.is_host()) place = input.tensor.place;
  }
  for (const Tensor& output : call.outputs) {
    if (place.is_host()) place = output.place;
  }
  return call.backend_named(place.is_host() ? "cpu" : place.text());
}

Queue queue_of(const OperatorCall& call) {
  expect_thread_count(call.threads);
  return {call.stream, call.threads == 0 ? default_threads() : call.threads};
}

bool has_elements(const Tensor& tensor) { return tensor && tensor.elements() > 0; }

/// Whether two arrays begin at one place. Throws if they overlap in another way.
bool coincide(std::string_view out_name, const Tensor& out, std::string_view name,
              const Tensor& other) {
  if (!has_elements(other) || out.place != other.place) return false;
  expect_same_or_apart(out_name, out, name, other);
  const bool by_handle = out.place.memory == ENGRAM_MEMORY_WEBGPU;
  return out.position() == other.position() && (!by_handle || out.data.base == other.data.base);
}

/// Whether a kernel that wrote an output directly would destroy what it has yet to read.
bool needs_copy(std::initializer_list<OperatorInput> inputs, const OperatorCall& call, int index) {
  const char* name = call.results[index].name;
  const Tensor& output = call.outputs[index];
  for (int other = 0; other < index; ++other) {
    const char* other_name = call.results[other].name;
    if (coincide(name, output, other_name, call.outputs[other])) {
      bad_value("{}: it is the same array as {}, but outputs must be apart", name, other_name);
    }
    expect_apart(name, output, other_name, call.outputs[other]);
  }
  bool copy = false;
  for (const OperatorInput& input : inputs) {
    if (coincide(name, output, input.name, input.tensor) && input.updated_by != index) copy = true;
  }
  return copy;
}

void check_offsets(const Spans& spans) {
  for (int64_t i = 0; i <= spans.sequences; ++i) {
    if (spans.offset_is_good(i)) continue;
    const int64_t offset = spans.offsets[i];
    if (i == 0) bad_value("{}: entry 0 is {}, but must be 0", kOffsetsName, offset);
    if (offset <= spans.offsets[i - 1]) {
      bad_value("{}: entry {} is {}, but must be above the one before it, {}", kOffsetsName, i,
                offset, spans.offsets[i - 1]);
    }
    bad_value("{}: the last entry is {}, but must be the number of tokens, {}", kOffsetsName,
              offset, spans.tokens);
  }
}

}  // namespace

// Backends live as long as the process, and so do these contexts.
Context& operator_context(Backend& backend) {
  static auto* const contexts = new std::map<const Backend*, std::unique_ptr<Context>>;
  auto lock = brief_lock();
  if (const auto found = contexts->find(&backend); found != contexts->end()) return *found->second;
  lock.unlock();
  auto made =
      std::make_unique<Context>(std::shared_ptr<Backend>(std::shared_ptr<void>(), &backend), 0);
  lock.lock();
  Context& context = *contexts->try_emplace(&backend, std::move(made)).first->second;
  lock.unlock();  // before `made` ends, if another thread's was kept
  return context;
}

OperatorLaunch::OperatorLaunch(std::initializer_list<OperatorInput> inputs,
                               const OperatorCall& call)
    : lease_(operator_context(choose_backend(inputs, call)), queue_of(call), [](Scratch&) {}) {
  expect_outputs(call.results, call.outputs);
  for (int i = 0; i < kMaxResults; ++i) {
    if (!has_elements(call.outputs[i])) continue;
    const bool apart = needs_copy(inputs, call, i);
    outputs_[i] = staging().output(call.results[i].name, call.outputs[i], apart).data;
  }
}

Address OperatorLaunch::input(std::string_view name, const Tensor& tensor) const {
  return has_elements(tensor) ? staging().input(name, tensor, queue()).data : Address{};
}

IntArray OperatorLaunch::integers(std::string_view name, const Tensor& tensor) const {
  return has_elements(tensor) ? staging().input(name, tensor, queue()).ints() : IntArray{};
}

Spans OperatorLaunch::with_offsets(Spans spans, const Tensor& offsets) const {
  if (!offsets) return spans;
  const Tensor tidy = staging().make_contiguous(offsets);
  if (tidy.place.is_host()) check_offsets({spans.tokens, spans.sequences, tidy.ints()});
  spans.offsets = integers(kOffsetsName, tidy);
  return spans;
}

}  // namespace engram
