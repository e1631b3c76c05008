// What the CPU backend's tests share. They use the backends directly, so that they need no other
// part of the library and cross-compile quickly.
#pragma once

#include <gtest/gtest.h>

#include <random>
#include <vector>

#include "backends/cpu/cpu.hpp"
#include "backends/reference/reference.hpp"
#include "mixer/kernels.hpp"
#include "onnx_ops/kernels.hpp"

namespace engram::cpu {

constexpr DType kActivations[] = {DType::kF32, DType::kBf16, DType::kF16};

/// Bytes that end where the memory does: touching one more kills the test.
class Guarded {
 public:
  explicit Guarded(int64_t bytes = 0);

  template <class T>
  explicit Guarded(const std::vector<T>& values) : Guarded(values.size() * sizeof(T)) {
    std::copy_n(reinterpret_cast<const uint8_t*>(values.data()), size_, data_);
  }

  uint8_t* data() const { return data_; }
  int64_t size() const { return size_; }
  Address address() const { return size_ > 0 ? Address{data_} : Address{}; }
  IntArray ints(int32_t element_bytes) const { return {address(), element_bytes}; }
  std::vector<uint8_t> bytes() const { return {data_, data_ + size_}; }
  std::vector<float> floats(DType dtype) const;

 private:
  Buffer mapping_;
  uint8_t* data_;
  int64_t size_;
};

/// Runs once for each instruction set of the machine, with a seeded generator.
class IsaTest : public testing::TestWithParam<Isa> {
 protected:
  int64_t between(int64_t low, int64_t high);
  std::vector<float> normal(int64_t count, float deviation = 1);
  Guarded normal_array(DType dtype, int64_t count, float deviation = 1);
  Guarded random_bytes(int64_t count);

  std::shared_ptr<Backend> cpu_ = make_cpu_backend(GetParam());
  std::shared_ptr<Backend> reference_ = make_reference_backend();
  std::mt19937_64 random_{7};  // NOLINT(bugprone-random-generator-seed)
};

std::vector<Isa> machine_isas();

#define ENGRAM_FOR_EVERY_ISA(Suite)                                           \
  INSTANTIATE_TEST_SUITE_P(Machine, Suite, testing::ValuesIn(machine_isas()), \
                           [](const auto& test) { return std::string(name_of(test.param)); })

/// The same bits, but that any NaN equals any other.
testing::AssertionResult identical(const std::vector<float>& found,
                                   const std::vector<float>& expected);

/// Relative, in the L2 norm.
double relative_error(const std::vector<float>& found, const std::vector<float>& expected);

/// For two results that are each rounded once from float32 arithmetic. In 16 bits they then differ
/// in a few elements, by one place.
double tolerance(DType dtype);

}  // namespace engram::cpu
