#include <numeric>

#include "fixture.hpp"

namespace {

using engram::check;
using Buffer = std::unique_ptr<engram_buffer, void (*)(engram_buffer*)>;

Buffer allocate(const std::string& device, int64_t bytes) {
  engram_buffer* buffer = nullptr;
  check(engram_buffer_allocate(device.c_str(), bytes, &buffer));
  return {buffer, engram_buffer_free};
}

TEST(Memory, CopiesAnyRangeOnEveryDevice) {
  for (const std::string& device : engram::devices()) {
    SCOPED_TRACE(device);
    std::vector<uint8_t> expected(23);
    const Buffer buffer = allocate(device, 23);
    uint8_t next = 0;
    for (const auto& [offset, bytes] : {std::pair(0, 23), {4, 8}, {1, 2}, {18, 5}, {23, 0}}) {
      std::iota(expected.begin() + offset, expected.begin() + offset + bytes, next += 30);
      check(engram_buffer_upload(buffer.get(), offset, expected.data() + offset, bytes, nullptr));
    }
    check(engram_device_wait(device.c_str(), nullptr));
    std::vector<uint8_t> found(23);
    check(engram_buffer_download(buffer.get(), 0, found.data(), 7, nullptr));
    check(engram_buffer_download(buffer.get(), 7, found.data() + 7, 16, nullptr));
    EXPECT_EQ(found, expected);
    EXPECT_NE(allocate(device, 0), nullptr);
  }
}

TEST(Memory, RefusesWhatIsOutsideABuffer) {
  const Buffer buffer = allocate("cpu", 8);
  int64_t word = 0;
  for (const auto& range : {std::pair<int64_t, int64_t>(1, 8), {-1, 1}, {0, -1}, {INT64_MAX, 8}}) {
    EXPECT_TRUE(refuses(ENGRAM_ERROR_VALUE, "not within its 8", [&] {
      check(engram_buffer_upload(buffer.get(), range.first, &word, range.second, nullptr));
    }));
    EXPECT_TRUE(refuses(ENGRAM_ERROR_VALUE, "not within its 8", [&] {
      check(engram_buffer_download(buffer.get(), range.first, &word, range.second, nullptr));
    }));
  }
  EXPECT_TRUE(refuses(ENGRAM_ERROR_VALUE, "to: this is required", [&] {
    check(engram_buffer_download(buffer.get(), 0, nullptr, 8, nullptr));
  }));
  EXPECT_TRUE(refuses(ENGRAM_ERROR_VALUE, "bytes: -1", [] { allocate("cpu", -1); }));
  EXPECT_TRUE(refuses(ENGRAM_ERROR_VALUE, "'tpu' is unknown", [] { allocate("tpu", 1); }));
}

}  // namespace
