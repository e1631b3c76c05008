#include "table/load.hpp"

#include <atomic>

#include "base/threads.hpp"
#include "formats/read_plane.hpp"
#include "table/room.hpp"

namespace engram {
namespace {

/// Long enough for a disk's full speed, and short enough that an interruption is felt at once.
constexpr int64_t kPieceBytes = 8 << 20;
constexpr int64_t kBytesBetweenChecks = 128 << 20;

/// A multiple of 4 rows, so that a piece begins at a whole word, as WebGPU's copies need.
int64_t piece_rows(const RowRange& range) {
  return round_up(ceil_div(kPieceBytes, row_bytes(range.format())), 4);
}

/// Reads `count` rows, from the id `first` on, on all threads into the one block of `layout` at
/// `to`. `report` gets the bytes so far, on the caller's thread alone.
void read_pieces(const RowRange& range, int64_t first, int64_t count, const BlockLayout& layout,
                 uint8_t* to, int threads, PreparePiece prepare,
                 FunctionRef<void(int64_t)> report) {
  const int64_t step = piece_rows(range);
  std::atomic<int64_t> done = 0;
  parallel_for(threads, ceil_div(count, step), [&](int64_t piece, int worker) {
    const int64_t rows = std::min(step, count - piece * step);
    std::array<uint8_t*, kPlanes> starts{};
    for (int p = 0; p < kPlanes && layout.stride(p) > 0; ++p) {
      starts[p] = to + layout.plane_offset(0, p) + piece * step * layout.stride(p);
      if (prepare != nullptr) prepare(starts[p], rows * layout.stride(p));
    }
    read_planes(range.stored(), first + piece * step, rows, starts);
    done += rows * row_bytes(range.format());
    if (worker == 0) report(done);
  });
}

/// Keeps an error from freeing memory that a queued copy still uses.
struct WaitOnExit {
  ~WaitOnExit() {
    try {
      device.wait({});
    } catch (const std::exception&) {
      // A device that has failed copies nothing more.
    }
  }

  Memory& device;
};

}  // namespace

void load_to_host(const RowRange& range, uint8_t* to, const TableOptions& options,
                  PreparePiece prepare) {
  const BlockLayout layout(range.format(), range.rows());
  int64_t checked = 0;
  const auto report = [&](int64_t done) {
    options.progress.report(done, range.bytes());
    if (done - checked < kBytesBetweenChecks) return;
    checked = done;
    expect_room(range.bytes() - done, available_host_bytes(), "host memory to finish loading",
                options);
  };
  report(0);
  read_pieces(range, range.first_row(), range.rows(), layout, to, options.threads, prepare, report);
  options.progress.report(range.bytes(), range.bytes());
}

std::vector<Buffer> load_to_device(const RowRange& range, const BlockLayout& layout, Memory& device,
                                   const TableOptions& options) {
  std::vector<Buffer> blocks(layout.blocks());
  for (int64_t b = 0, held = 0; b < layout.blocks(); held += layout.bytes(b++)) {
    try {
      blocks[b] = device.allocate(layout.bytes(b));
    } catch (const Error& error) {
      // A device that cannot tell its free memory has now shown it.
      if (error.status() == ENGRAM_ERROR_MEMORY && b > 0) {
        expect_room(range.bytes(), held, device.place().text() + " memory", options);
      }
      throw;
    }
  }

  // The threads fill one pinned buffer while the device empties the other.
  std::array<Buffer, 2> pinned;
  const int threads = std::min(options.threads, 16);
  const int64_t step = piece_rows(range) * threads;
  const BlockLayout staged(range.format(), std::min(step, layout.rows(0)));
  const WaitOnExit copies{device};  // after the buffers that it protects
  int64_t done = 0;
  options.progress.report(0, range.bytes());
  for (int64_t b = 0; b < layout.blocks(); ++b) {
    for (int64_t row = 0; row < layout.rows(b); row += step) {
      const int64_t rows = std::min(step, layout.rows(b) - row);
      if (!pinned[0]) pinned[0] = device.allocate_pinned(staged.bytes());
      auto* piece = static_cast<uint8_t*>(pinned[0].get());
      read_pieces(range, range.first_row() + layout.first_row(b) + row, rows, staged, piece,
                  threads, nullptr, [](int64_t) {});
      device.wait({});
      for (int p = 0; p < kPlanes && layout.stride(p) > 0; ++p) {
        const int64_t stride = layout.stride(p);
        device.upload_pinned(address_of(blocks[b]) + layout.plane_offset(b, p) + row * stride,
                             piece + staged.plane_offset(0, p), round_up(rows * stride, 4), {});
      }
      std::swap(pinned[0], pinned[1]);
      done += rows * row_bytes(range.format());
      options.progress.report(done, range.bytes());
    }
  }
  device.wait({});
  return blocks;
}

}  // namespace engram
