// Borrowed arrays, and the checks that every plan makes of them.
#pragma once

#include <array>
#include <initializer_list>
#include <span>
#include <string>
#include <string_view>

#include "base/dtype.hpp"

namespace engram {

const char* name_of(DType dtype);
DType dtype_named(std::string_view name);

/// Which memory an array lives in.
struct Place {
  engram_memory memory = ENGRAM_MEMORY_HOST;
  int32_t index = 0;

  bool is_host() const { return memory == ENGRAM_MEMORY_HOST; }
  bool operator==(const Place&) const = default;
  std::string text() const;
};

/// Sizes or strides, kept inline so that a call allocates nothing.
class Shape {
 public:
  static constexpr int kMaxRank = 16;

  Shape() = default;
  Shape(std::initializer_list<int64_t> sizes) : Shape(std::span(sizes.begin(), sizes.size())) {}
  explicit Shape(std::span<const int64_t> sizes);

  int rank() const { return rank_; }
  int64_t operator[](int axis) const { return sizes_[axis]; }
  int64_t& operator[](int axis) { return sizes_[axis]; }
  int64_t back() const { return sizes_[rank_ - 1]; }
  const int64_t* begin() const { return sizes_.data(); }
  const int64_t* end() const { return sizes_.data() + rank_; }
  bool operator==(const Shape&) const = default;

  /// Axes `first` up to, but without, `last`.
  Shape slice(int first, int last) const {
    return Shape(std::span(begin() + first, begin() + last));
  }
  Shape plus(const Shape& more) const;
  int64_t elements() const;
  Shape row_major_strides() const;
  std::string text() const;

 private:
  std::array<int64_t, kMaxRank> sizes_{};  // zero past the rank, for operator==
  int rank_ = 0;
};

/// An array that someone else owns. The default one is absent.
struct Tensor {
  Address data;
  DType dtype = DType::kNone;
  Place place;
  Shape shape;
  Shape strides;  // in elements

  static Tensor dense(Address data, DType dtype, const Shape& shape, Place place = {}) {
    return {data, dtype, place, shape, shape.row_major_strides()};
  }

  explicit operator bool() const { return dtype != DType::kNone; }
  int rank() const { return shape.rank(); }
  int64_t elements() const { return shape.elements(); }
  int64_t bytes() const { return bytes_of(dtype, elements()); }
  bool is_contiguous() const;

  /// The first element's address as a number; on WebGPU, its offset in its buffer.
  int64_t position() const {
    const bool by_handle = place.memory == ENGRAM_MEMORY_WEBGPU;
    return (by_handle ? 0 : reinterpret_cast<intptr_t>(data.base)) + data.offset;
  }

  /// For a contiguous tensor of integers; absent if this is.
  IntArray ints() const { return {data, static_cast<int32_t>(bytes_of(dtype))}; }
};

/// Copies between two host tensors of one shape and type, with any strides.
void copy_on_host(const Tensor& to, const Tensor& from);

// Each of these throws an error that begins with `name`. All but the first pass an absent tensor.
void expect_present(std::string_view name, const Tensor& tensor);
void expect_dtype(std::string_view name, const Tensor& tensor, std::initializer_list<DType> dtypes);
void expect_rank(std::string_view name, const Tensor& tensor, int rank, std::string_view axes);
void expect_shape(std::string_view name, const Tensor& tensor, const Shape& shape,
                  std::string_view meaning);

}  // namespace engram
