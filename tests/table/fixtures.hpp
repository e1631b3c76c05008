// Tables whose every byte is known, and devices that behave as GPUs do but live in host memory.
#pragma once

#include <gtest/gtest.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <functional>
#include <random>

#include "formats/encoding.hpp"
#include "table/gather.hpp"

namespace engram {

constexpr RowFormat kFp8{Encoding::kFp8, 160};
constexpr RowFormat kAffine{Encoding::kAffine, 40, 8, 3, DType::kBf16};  // planes of 15, 10 and 10

/// Never zero, so that a row that was not fetched cannot pass for one.
inline uint8_t byte_of(int64_t id, int plane, int64_t at, int seed = 0) {
  return 1 + (id * 131 + id / 251 + int64_t{plane} * 59 + at * 7 + seed) % 255;
}

/// A file without a name, in which each plane of each shard starts at an odd offset.
struct TestTable {
  TestTable(const RowFormat& format, int64_t rows, int64_t shard_rows, int seed = 0)
      : descriptor(memfd_create("table", 0)), stored{format, rows, shard_rows} {
    std::vector<uint8_t> bytes;
    for (int64_t first = 0; first < rows; first += shard_rows) {
      auto& shard = stored.shards.emplace_back();
      for (int p = 0; p < kPlanes && plane_bytes(format, p) > 0; ++p) {
        const int64_t stride = plane_bytes(format, p);
        bytes.resize(bytes.size() | 1);
        shard[p].data.offset = std::ssize(bytes);
        for (int64_t id = first; id < std::min(rows, first + shard_rows); ++id) {
          for (int64_t at = 0; at < stride; ++at) bytes.push_back(byte_of(id, p, at, seed));
        }
      }
    }
    EXPECT_EQ(write(descriptor, bytes.data(), bytes.size()), std::ssize(bytes));
    const auto file = std::make_shared<File>(fmt::format("/proc/self/fd/{}", descriptor));
    for (auto& shard : stored.shards) {
      for (int p = 0; p < kPlanes && plane_bytes(format, p) > 0; ++p) {
        shard[p].file = file;
      }
    }
  }
  TestTable(const TestTable&) = delete;
  TestTable& operator=(const TestTable&) = delete;
  ~TestTable() { close(descriptor); }

  int descriptor;
  StoredMatrix stored;
};

class TestDevice : public Memory {
 public:
  explicit TestDevice(engram_memory memory = ENGRAM_MEMORY_HOST) : memory_(memory) {}

  std::optional<int64_t> free = int64_t{1} << 40;
  bool shares = false;
  int64_t max_buffer = std::numeric_limits<int64_t>::max();
  std::atomic<int64_t> allocations = 0;
  int64_t mapped_bytes = 0;
  bool capturing = false;  // queued work then only joins the graph
  std::vector<std::function<void()>> graph;

  void replay() const {
    for (const auto& work : graph) work();
  }

  Place place() const override { return {memory_}; }
  bool shares_host_memory() const override { return shares; }
  std::optional<int64_t> free_bytes() override { return free; }
  int64_t max_buffer_bytes() const override { return max_buffer; }

  Buffer allocate(int64_t bytes) override {
    EXPECT_LE(bytes, max_buffer);
    ++allocations;
    return allocate_host(bytes);
  }
  Buffer allocate_zeros(int64_t bytes) override {
    Buffer zeros = allocate(bytes);
    memset(zeros.get(), 0, bytes);
    return zeros;
  }
  Buffer map_host(void* host, int64_t bytes) override {
    if (memory_ == ENGRAM_MEMORY_WEBGPU) return nullptr;
    mapped_bytes += bytes;
    return {host, [](void*) {}};
  }

  void zero(Address /*to*/, int64_t /*bytes*/, Queue /*queue*/) override { ADD_FAILURE(); }
  void copy(const Tensor& /*to*/, const Tensor& /*from*/, Queue /*queue*/) override {
    ADD_FAILURE();
  }
  void upload(Address to, const void* from, int64_t bytes, Queue /*queue*/) override {
    EXPECT_TRUE(memory_ != ENGRAM_MEMORY_WEBGPU || (to.offset | bytes) % 4 == 0);
    enqueue([=] { memcpy(to.as<void>(), from, bytes); });
  }
  void download(void* to, Address from, int64_t bytes, Queue /*queue*/) override {
    enqueue([=] { memcpy(to, from.as<void>(), bytes); });
  }
  void run_on_host(const std::function<void()>& task, Queue /*queue*/) override { enqueue(task); }
  void wait(Queue /*queue*/) override {}

 private:
  void enqueue(std::function<void()> work) {
    capturing ? graph.push_back(std::move(work)) : work();
  }

  engram_memory memory_;
};

/// With repeats, and with ids on both sides of the table.
inline std::vector<int64_t> random_ids(int64_t count, int64_t rows, unsigned seed = 0) {
  std::mt19937 random(seed);
  std::vector<int64_t> ids(count);
  for (int64_t& id : ids) id = std::uniform_int_distribution<int64_t>(-1, rows)(random);
  return ids;
}

inline IntArray as_array(std::vector<int64_t>& ids) { return {{ids.data()}, 8}; }

/// A gather with the workspace and the record of faults that a call would give it.
struct TestGather {
  TestGather(Placement& table, TestDevice& device, int64_t count)
      : arenas(device), scratch(device.place(), &arenas), gather(table, device, count, scratch) {}

  RowSource run(std::vector<int64_t>& ids, int threads = 2) {
    return gather.run(as_array(ids), faults, {.threads = threads});
  }

  Arenas arenas;
  Scratch scratch;
  Gather gather;
  Faults faults{nullptr};
};

/// How many of the source's rows are not the table's, or are found though the table lacks them.
inline int64_t wrong_rows(const RowSource& source, const std::vector<int64_t>& ids, int seed = 0) {
  const RowView& view = *source.view;
  int64_t wrong = 0;
  for (int64_t i = 0; i < std::ssize(ids); ++i) {
    const int64_t index = source.find(i);
    bool right = source.held.holds(ids[i]) == (index >= 0);
    for (int p = 0; p < kPlanes && index >= 0; ++p) {
      const uint8_t* bytes = view.row(index).plane[p];
      for (int64_t at = 0, size = plane_bytes(view.format, p); at < size; ++at) {
        right &= bytes[at] == byte_of(ids[i], p, at, seed);
      }
    }
    wrong += right ? 0 : 1;
  }
  return wrong;
}

/// Fetches the rows as a call would.
inline int64_t wrong_rows(Placement& table, TestDevice& device, std::vector<int64_t> ids,
                          int seed = 0) {
  if (const RowView* view = table.in_place(std::ssize(ids))) {
    return wrong_rows({RowSource::Kind::kById, view, table.held(), as_array(ids)}, ids, seed);
  }
  TestGather gather(table, device, std::ssize(ids));
  return wrong_rows(gather.run(ids), ids, seed);
}

/// The message of the error with this status that `call` throws.
inline std::string error_of(engram_status status, const std::function<void()>& call) {
  try {
    call();
  } catch (const Error& error) {
    EXPECT_EQ(error.status(), status) << error.what();
    return error.what();
  }
  return "no error";
}

#define EXPECT_CONTAINS(text, part) EXPECT_PRED_FORMAT2(testing::IsSubstring, part, text)

/// Starts a child process that ends with the result of `body`.
inline pid_t start_child(const std::function<int()>& body) {
  const pid_t child = fork();
  if (child != 0) return child;
  alarm(60);
  try {
    _exit(body());
  } catch (...) {
    _exit(100);
  }
}

inline int exit_code_of(pid_t child) {
  int status = 0;
  waitpid(child, &status, 0);
  return WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status);
}

}  // namespace engram
