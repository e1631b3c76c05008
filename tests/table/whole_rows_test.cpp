// A file in which the planes of each row lie side by side.
#include "fixtures.hpp"
#include "formats/read_plane.hpp"
#include "mock_disk.hpp"

namespace engram {
namespace {

constexpr int64_t kRowBytes = 35;  // of kAffine

/// The first row is at byte 1.
StoredMatrix whole_rows(int64_t rows) {
  StoredMatrix stored{.format = kAffine, .rows = rows, .shard_rows = rows, .whole_rows = true};
  std::vector<uint8_t> bytes(1);
  for (int64_t id = 0; id < rows; ++id) {
    for (int p = 0; p < kPlanes; ++p) {
      for (int at = 0; at < (p == kCodes ? 15 : 10); ++at) bytes.push_back(byte_of(id, p, at));
    }
  }
  const int descriptor = memfd_create("whole-rows", 0);
  EXPECT_EQ(write(descriptor, bytes.data(), bytes.size()), std::ssize(bytes));
  const auto file = std::make_shared<File>(fmt::format("/proc/self/fd/{}", descriptor));
  close(descriptor);
  stored.shards = {{{{{nullptr, 1}, file}, {{nullptr, 16}, file}, {{nullptr, 26}, file}}}};
  return stored;
}

TEST(WholeRows, ARowIsOneReadAlsoAcrossTheEndOfAPage) {
  const StoredMatrix stored = whole_rows(4000);
  TestDevice device;
  // A page ends within row 234's codes, 2340's scales and 3393's biases, and just before row 117.
  for (const int64_t id : {0, 117, 234, 2340, 3393, 3999}) {
    const MockDisk disk;
    EXPECT_EQ(wrong_rows(*place_table(stored, device, {"disk"}), device, {id}), 0);
    ASSERT_EQ(disk.reads().size(), 1);
    EXPECT_EQ(disk.reads()[0].offset, 1 + id * kRowBytes);
    EXPECT_EQ(disk.reads()[0].bytes, kRowBytes);
  }
}

TEST(WholeRows, ALoadOfManyPiecesReadsEachByteOnce) {
  constexpr int64_t kRows = 250'000;
  const StoredMatrix stored = whole_rows(kRows);
  std::vector<int64_t> ids = random_ids(3000, kRows);
  ids.insert(ids.end(), {2, 3, kRows - 1});
  for (const auto memory : {ENGRAM_MEMORY_HOST, ENGRAM_MEMORY_WEBGPU}) {
    for (const int threads : {1, 2}) {
      const MockDisk disk;
      TestDevice device(memory);
      TableOptions options{.placement = "device", .threads = threads};
      options.row_range = {3, kRows};
      EXPECT_EQ(wrong_rows(*place_table(stored, device, options), device, ids), 0);
      int64_t bytes = 0;
      for (const MockDisk::Read& read : disk.reads()) bytes += read.bytes;
      EXPECT_EQ(bytes, (kRows - 3) * kRowBytes);
    }
  }
}

TEST(WholeRows, ComeFromTheMappingAndIntoMemoryAsOthersDo) {
  const StoredMatrix stored = whole_rows(5000);
  TestDevice device;
  const auto table = place_table(stored, device, {.placement = "disk", .cache_bytes = 20'000});
  for (unsigned seed = 0; seed < 5; ++seed) {
    EXPECT_EQ(wrong_rows(*table, device, random_ids(3000, 5000, seed)), 0);
  }
  EXPECT_EQ(in_memory(stored).row(4999).plane[kBiases][9], byte_of(4999, kBiases, 9));
}

}  // namespace
}  // namespace engram
