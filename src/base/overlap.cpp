#include "base/overlap.hpp"

#include <algorithm>

#include "base/error.hpp"

namespace engram {
namespace {

/// The bytes of an array, in any order: from `start`, `unit` bytes repeated along each axis.
struct Footprint {
  struct Axis {
    int64_t stride;  // in bytes, and not negative
    int64_t size;
    int number;
  };

  explicit Footprint(const Tensor& tensor)
      : start(tensor.position()), unit(bytes_of(tensor.dtype)) {
    if (tensor.is_contiguous()) {
      unit = tensor.bytes();
      return;
    }
    for (int axis = 0; axis < tensor.rank(); ++axis) {
      const int64_t stride = tensor.strides[axis] * unit;
      const int64_t size = tensor.shape[axis];
      if (size == 1) continue;
      start += std::min<int64_t>(0, stride * (size - 1));
      int at = rank++;
      for (; at > 0 && axes[at - 1].stride > std::abs(stride); --at) axes[at] = axes[at - 1];
      axes[at] = {std::abs(stride), size, axis};
    }
  }

  /// From the first byte to the end of the last, over the `count` axes with the smallest strides.
  int64_t span(int count) const {
    int64_t bytes = unit;
    for (int i = 0; i < count; ++i) bytes += axes[i].stride * (axes[i].size - 1);
    return bytes;
  }

  /// The same, without the axes that step by whole periods.
  int64_t span_within(int64_t period) const {
    int64_t bytes = unit;
    for (int i = 0; i < rank; ++i) {
      if (axes[i].stride % period != 0) bytes += axes[i].stride * (axes[i].size - 1);
    }
    return bytes;
  }

  int64_t start;
  int64_t unit;
  int rank = 0;
  std::array<Axis, Shape::kMaxRank> axes;  // by rising stride
};

/// Whether, with some stride of `a` as the period, the two keep to different parts of each period.
bool take_turns(const Footprint& a, const Footprint& b) {
  return std::any_of(a.axes.begin(), a.axes.begin() + a.rank, [&](const Footprint::Axis& axis) {
    const int64_t period = axis.stride;
    if (period == 0) return false;
    const int64_t shift = ((b.start - a.start) % period + period) % period;
    return a.span_within(period) <= shift && shift + b.span_within(period) <= period;
  });
}

bool are_used_in_place(const Tensor& out, const Tensor& in) {
  return out && in && out.is_contiguous() && in.is_contiguous();
}

bool may_overlap(const Tensor& first, const Tensor& second) {
  if (!first || !second || first.place != second.place) return false;
  if (first.place.memory == ENGRAM_MEMORY_WEBGPU && first.data.base != second.data.base)
    return false;
  if (first.elements() == 0 || second.elements() == 0) return false;
  const Footprint a(first);
  const Footprint b(second);
  return a.start < b.start + b.span(b.rank) && b.start < a.start + a.span(a.rank) &&
         !take_turns(a, b) && !take_turns(b, a);
}

}  // namespace

void expect_apart(std::string_view out_name, const Tensor& out, std::string_view name,
                  const Tensor& other) {
  if (!may_overlap(out, other)) return;
  bad_value("{}: it overlaps {} at a distance of {} bytes, but must be apart", out_name, name,
            out.position() - other.position());
}

void expect_apart_from_input(std::string_view out_name, const Tensor& out, std::string_view in_name,
                             const Tensor& in) {
  if (are_used_in_place(out, in)) expect_apart(out_name, out, in_name, in);
}

void expect_same_or_apart(std::string_view out_name, const Tensor& out, std::string_view in_name,
                          const Tensor& in) {
  const int64_t shift = out.position() - in.position();
  if (shift == 0 || !are_used_in_place(out, in) || !may_overlap(out, in)) return;
  bad_value("{}: it overlaps {} at a distance of {} bytes, but must be the same array or apart",
            out_name, in_name, shift);
}

void expect_distinct_elements(std::string_view name, const Tensor& out) {
  if (!out || out.elements() == 0) return;
  const Footprint footprint(out);
  for (int i = 0; i < footprint.rank; ++i) {
    const Footprint::Axis& axis = footprint.axes[i];
    if (axis.stride >= footprint.span(i)) continue;
    bad_value("{}: axis {} has a stride of {}, so some of its {} results would share one place",
              name, axis.number, out.strides[axis.number], axis.size);
  }
}

}  // namespace engram
