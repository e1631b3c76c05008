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
int64_t piece_rows(int64_t stride) { return round_up(ceil_div(kPieceBytes, stride), 4); }

/// Reads one plane of consecutive rows on all threads. `report` runs on the caller's alone.
void read_pieces(const RowRange& range, int plane, int64_t first, int64_t count, uint8_t* to,
                 int threads, PreparePiece prepare, FunctionRef<void(int64_t)> report) {
  const int64_t stride = plane_bytes(range.format(), plane);
  const int64_t step = piece_rows(stride);
  std::atomic<int64_t> done = 0;
  parallel_for(threads, ceil_div(count, step), [&](int64_t piece, int worker) {
    const int64_t rows = std::min(step, count - piece * step);
    uint8_t* start = to + piece * step * stride;
    if (prepare != nullptr) prepare(start, rows * stride);
    read_plane(range.stored(), plane, first + piece * step, rows, start);
    done += rows * stride;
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
  int64_t before = 0;
  int64_t checked = 0;
  const auto report = [&](int64_t done_in_plane) {
    const int64_t done = before + done_in_plane;
    options.progress.report(done, range.bytes());
    if (done - checked < kBytesBetweenChecks) return;
    checked = done;
    expect_room(range.bytes() - done, available_host_bytes(), "host memory to finish loading",
                options);
  };
  report(0);
  for (int p = 0; p < kPlanes && layout.stride(p) > 0; ++p) {
    read_pieces(range, p, range.first_row(), range.rows(), to + layout.plane_offset(0, p),
                options.threads, prepare, report);
    before += range.rows() * layout.stride(p);
  }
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
  int64_t most = 0;
  for (int p = 0; p < kPlanes && layout.stride(p) > 0; ++p) {
    const int64_t rows = std::min(piece_rows(layout.stride(p)) * threads, layout.rows(0));
    most = std::max(most, round_up(rows * layout.stride(p), 4));
  }
  const WaitOnExit copies{device};  // after the buffers that it protects
  int64_t done = 0;
  options.progress.report(0, range.bytes());
  for (int64_t b = 0; b < layout.blocks(); ++b) {
    for (int p = 0; p < kPlanes && layout.stride(p) > 0; ++p) {
      const int64_t stride = layout.stride(p);
      const int64_t step = piece_rows(stride) * threads;
      for (int64_t row = 0; row < layout.rows(b); row += step) {
        const int64_t rows = std::min(step, layout.rows(b) - row);
        const int64_t padded = round_up(rows * stride, 4);
        if (!pinned[0]) pinned[0] = device.allocate_pinned(most);
        auto* piece = static_cast<uint8_t*>(pinned[0].get());
        read_pieces(range, p, range.first_row() + layout.first_row(b) + row, rows, piece, threads,
                    nullptr, [](int64_t) {});
        device.wait({});
        device.upload_pinned(address_of(blocks[b]) + layout.plane_offset(b, p) + row * stride,
                             piece, padded, {});
        std::swap(pinned[0], pinned[1]);
        done += rows * stride;
        options.progress.report(done, range.bytes());
      }
    }
  }
  device.wait({});
  return blocks;
}

}  // namespace engram
