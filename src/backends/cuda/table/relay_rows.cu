// The GPU's side of table/relay.hpp. The first blocks post the ids, and each of the others reads
// its own chunks: from the staging buffer if the host has flagged them, and else in place.
#include "backends/cuda/common/launch.cuh"
#include "backends/cuda/table/relay_rows.hpp"

namespace engram::cuda {
namespace {

// A row's codes and its scales are read by different warps, so that their trips overlap.
constexpr int kCodeThreads = 256;
constexpr int kThreads = kCodeThreads + 2 * kWarp;
constexpr int kIdsInBlock = 4 * kThreads;
constexpr int kMostPosters = 16;

// Chunks are stolen in turn from the back, with this many rows in flight. That fills the link, and
// more would only queue for address translation while the host could have served them.
constexpr int kStolenRowsInFlight = 512;

// A chunk's turn also comes by the clock, at a little under the pace of reads in place. So no block
// waits for another, nor for a thread of the host that has lost its core.
constexpr int kCyclesForRow = 80;

constexpr int kReaders = RelayMailbox::kReaders;

struct Args : RelayArgs {
  unsigned posters;
  int32_t chunk_rows;
  int32_t chunks;
};

__global__ void claim_kernel(const __grid_constant__ RelayArgs args) {
  pdl_wait();
  const bool won = atomicCAS(&args.lock->held, 0, 1) == 0;
  __threadfence();
  *args.ticket = {won ? atomicAdd(&args.lock->requests, 1) + 1 : 0};
}

__device__ __forceinline__ uint32_t row_at(const Args& args, int32_t i) {
  if (i >= args.count) return RelayMailbox::kNotHeld;
  const uint64_t row = static_cast<uint64_t>(args.ids[i]) - args.first_row;
  return row < static_cast<uint64_t>(args.rows) ? row : RelayMailbox::kNotHeld;
}

__device__ void post_ids(const Args& args, uint64_t number) {
  for (int32_t i = blockIdx.x * kIdsInBlock + 4 * threadIdx.x; i < args.count;
       i += args.posters * kIdsInBlock) {
    *reinterpret_cast<uint4*>(args.mailbox->rows + i) = {row_at(args, i), row_at(args, i + 1),
                                                         row_at(args, i + 2), row_at(args, i + 3)};
  }
  __syncthreads();
  if (threadIdx.x != 0) return;
  __threadfence_system();
  if (args.posters > 1) {
    if (atomicAdd(&args.ticket->published, 1) != args.posters - 1) return;
    __threadfence_system();
  }
  *static_cast<volatile uint64_t*>(&args.mailbox->request) =
      number << RelayMailbox::kCountBits | args.count;
}

/// The threads that copy one plane.
struct Team {
  int thread;
  int size;
};

/// to[i] = *from(i) for i below `count`, where from(i) is not null.
template <class Unit, class From>
__device__ __forceinline__ void copy_units(Unit* to, int count, Team team, const From& from) {
  constexpr int kInFlight = 4;
#pragma unroll 1
  for (int first = team.thread; first < count; first += kInFlight * team.size) {
    Unit units[kInFlight] = {};
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) {
      const int i = first + j * team.size;
      if (const Unit* unit = i < count ? from(i) : nullptr) units[j] = __ldcg(unit);
    }
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) {
      if (const int i = first + j * team.size; i < count) to[i] = units[j];
    }
  }
}

/// Both buffers have room to round the last chunk up to 16 bytes.
__device__ void receive(const RelayArgs::Plane& plane, int32_t first, int32_t count, Team team) {
  const int64_t offset = int64_t{first} * plane.row_bytes;
  const auto* from = reinterpret_cast<const uint4*>(plane.staged + offset);
  copy_units(reinterpret_cast<uint4*>(plane.out + offset), (count * plane.row_bytes + 15) / 16,
             team, [&](int i) { return from + i; });
}

__device__ void steal(const RelayArgs::Plane& plane, const uint32_t* rows, int32_t first,
                      int32_t count, Team team) {
  const auto by = [&]<class Unit>(Unit) {
    const unsigned units = plane.row_bytes / sizeof(Unit);
    const auto* table = reinterpret_cast<const Unit*>(plane.table);
    copy_units(reinterpret_cast<Unit*>(plane.out) + int64_t{first} * units, count * units, team,
               [&](unsigned i) {
                 const uint64_t row = rows[i / units];
                 return row == RelayMailbox::kNotHeld ? nullptr : table + row * units + i % units;
               });
  };
  switch (plane.unit) {
    case 16: return by(uint4{});
    case 8: return by(uint2{});
    case 4: return by(uint32_t{});
    case 2: return by(uint16_t{});
    default: return by(uint8_t{});
  }
}

__device__ __forceinline__ uint64_t ld_acquire_system(const uint64_t* word) {
  uint64_t value;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
  return value;
}

/// By a warp: the mask of those chunks in `left` that the host has flagged. It waits for one, or
/// gives 0 once this many chunks have had their turn to be stolen.
__device__ unsigned await_chunks(const Args& args, uint64_t number, int reader, unsigned left,
                                 int32_t turn, int64_t start) {
  const volatile uint32_t& stolen = args.ticket->stolen;
  const int32_t window = kStolenRowsInFlight / args.chunk_rows;
  if (number == 0 || turn < window) return 0;
  for (;;) {
    const bool is_turn = turn < int32_t(stolen) + window ||
                         clock64() - start > int64_t{turn} * args.chunk_rows * kCyclesForRow;
    const bool is_flagged = (left >> threadIdx.x & 1) != 0 &&
                            ld_acquire_system(&args.mailbox->done[reader][threadIdx.x]) == number;
    const unsigned flagged = __ballot_sync(kWholeWarp, is_flagged);
    if (flagged != 0 || __any_sync(kWholeWarp, is_turn)) return flagged;
  }
}

__device__ void read_chunks(const Args& args, uint64_t number, int reader) {
  __shared__ unsigned flagged;
  __shared__ uint32_t rows[RelayMailbox::kMaxChunkRows];
  const int64_t start = clock64();
  const bool has_codes = threadIdx.x < kCodeThreads;
  const Team team = has_codes ? Team{int(threadIdx.x), kCodeThreads}
                              : Team{int(threadIdx.x) - kCodeThreads, kThreads - kCodeThreads};
  const int last = (args.chunks - 1 - reader) / kReaders;
  int32_t turn = (args.chunks - 1 - reader) % kReaders;
  unsigned ready = 0;
  for (unsigned left = (2U << last) - 1; left != 0;) {
    if (ready == 0) {
      if (threadIdx.x < kWarp) {
        const unsigned found = await_chunks(args, number, reader, left, turn, start);
        if (threadIdx.x == 0) flagged = found;
      }
      __syncthreads();
      ready = flagged;
    }
    const bool steals = ready == 0;
    const int own = steals ? 31 - __clz(left) : __ffs(ready) - 1;
    left &= ~(1U << own);
    ready &= left;
    const int32_t first = (own * kReaders + reader) * args.chunk_rows;
    const int32_t count = min(args.chunk_rows, args.count - first);
    if (steals) {
      if (threadIdx.x < count) rows[threadIdx.x] = row_at(args, first + threadIdx.x);
      __syncthreads();
    }
#pragma unroll 1
    for (int p = has_codes ? 0 : 1; p < (has_codes ? 1 : kPlanes); ++p) {
      const RelayArgs::Plane& plane = args.planes[p];
      if (plane.row_bytes == 0) continue;
      steals ? steal(plane, rows, first, count, team) : receive(plane, first, count, team);
    }
    __syncthreads();
    if (steals) turn += kReaders;
    if (steals && threadIdx.x == 0) atomicAdd(&args.ticket->stolen, 1);
  }
}

__global__ void __launch_bounds__(kThreads) relay_kernel(const __grid_constant__ Args args) {
  pdl_wait();
  const uint64_t number = __ldcg(reinterpret_cast<const unsigned long long*>(&args.ticket->number));
  if (blockIdx.x >= args.posters) {
    read_chunks(args, number, blockIdx.x - args.posters);
  } else if (number != 0) {
    post_ids(args, number);
  }
  if (number == 0 || threadIdx.x != 0) return;
  __threadfence();
  if (atomicAdd(&args.ticket->exited, 1) != gridDim.x - 1) return;
  *static_cast<volatile uint64_t*>(&args.mailbox->ended) = number;
  __threadfence();
  atomicExch(&args.lock->held, 0);
}

}  // namespace

void relay_rows(const RelayArgs& args, const Stream& stream) {
  const int32_t chunk_rows = RelayMailbox::chunk_rows(args.count);
  const int32_t chunks = ceil_div(args.count, chunk_rows);
  const unsigned posters = clamp(args.count / (2 * kIdsInBlock), 1, kMostPosters);
  launch(claim_kernel, {1, 1}, stream, args);
  launch(relay_kernel, {posters + std::min(chunks, kReaders), kThreads}, stream,
         Args{args, posters, chunk_rows, chunks});
}

}  // namespace engram::cuda
