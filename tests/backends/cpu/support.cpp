#include "support.hpp"

#include <sys/mman.h>
#include <unistd.h>

namespace engram::cpu {

Guarded::Guarded(int64_t bytes) : size_(bytes) {
  const int64_t page = sysconf(_SC_PAGESIZE);
  const int64_t usable = round_up(bytes, page);
  void* base =
      mmap(nullptr, usable + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (base == MAP_FAILED || mprotect(static_cast<uint8_t*>(base) + usable, page, PROT_NONE) != 0) {
    throw std::bad_alloc();
  }
  mapping_ = Buffer(base, [=](void* mapped) { munmap(mapped, usable + page); });
  data_ = static_cast<uint8_t*>(base) + usable - bytes;
}

std::vector<float> Guarded::floats(DType dtype) const {
  std::vector<float> values(size_ / bytes_of(dtype));
  for (int64_t i = 0; i < std::ssize(values); ++i) values[i] = load_float(dtype, data_, i);
  return values;
}

int64_t IsaTest::between(int64_t low, int64_t high) {
  return std::uniform_int_distribution<int64_t>(low, high)(random_);
}

std::vector<float> IsaTest::normal(int64_t count, float deviation) {
  std::normal_distribution<float> distribution(0, deviation);
  std::vector<float> values(count);
  for (float& value : values) value = distribution(random_);
  return values;
}

Guarded IsaTest::normal_array(DType dtype, int64_t count, float deviation) {
  Guarded array(bytes_of(dtype, count));
  const std::vector<float> values = normal(count, deviation);
  for (int64_t i = 0; i < count; ++i) store_float(dtype, array.data(), i, values[i]);
  return array;
}

Guarded IsaTest::random_bytes(int64_t count) {
  Guarded array(count);
  std::generate_n(array.data(), count, [&] { return static_cast<uint8_t>(random_()); });
  return array;
}

std::vector<Isa> machine_isas() {
  std::vector<Isa> all;
  for (int i = 0; i <= static_cast<int>(machine_isa()); ++i) all.push_back(static_cast<Isa>(i));
  return all;
}

testing::AssertionResult identical(const std::vector<float>& found,
                                   const std::vector<float>& expected) {
  if (found.size() != expected.size()) return testing::AssertionFailure() << "the sizes differ";
  for (size_t i = 0; i < found.size(); ++i) {
    if (std::isnan(found[i]) && std::isnan(expected[i])) continue;
    if (bit_cast<uint32_t>(found[i]) == bit_cast<uint32_t>(expected[i])) continue;
    return testing::AssertionFailure()
           << "element " << i << " is " << found[i] << ", not " << expected[i];
  }
  return testing::AssertionSuccess();
}

double relative_error(const std::vector<float>& found, const std::vector<float>& expected) {
  double differences = 0;
  double squares = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    differences += std::pow(double{found.at(i)} - expected[i], 2);
    squares += std::pow(double{expected[i]}, 2);
  }
  return differences == 0 ? 0 : std::sqrt(differences / squares);
}

double tolerance(DType dtype) {
  if (dtype == DType::kF32) return 1e-5;
  return dtype == DType::kBf16 ? 0x1p-10 : 0x1p-13;  // an eighth of the last place of 1
}

}  // namespace engram::cpu
