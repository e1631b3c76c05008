#include "table/relay.hpp"

#include <chrono>

#include "base/error.hpp"
#include "base/fork.hpp"
#include "base/threads.hpp"
#include "table/copy_rows.hpp"
#include "table/layout.hpp"

namespace engram {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr int64_t kStagingBytes = 32 << 20;

// After a request the watcher spins, as the pool's threads do. Then it naps, briefly while a model
// may still be decoding, and longer once the table seems to be out of use.
constexpr auto kSpinTime = 200us;
constexpr auto kBusyTime = 1s;
constexpr auto kBusyNap = 50us;
constexpr auto kIdleNap = 2ms;

template <class T>
T read_word(T& word, std::memory_order order = std::memory_order_relaxed) {
  return std::atomic_ref(word).load(order);
}

}  // namespace

Relay::Relay(const RowView& rows, const RowView& mapped_rows, Memory& device, RelayKernels& kernels)
    : rows_(rows),
      mapped_rows_(mapped_rows),
      device_(device),
      kernels_(kernels),
      generation_(fork_generation()) {}

Relay::~Relay() {
  if (!watcher_) return;
  if (generation_ != fork_generation()) {
    std::ignore = watcher_.release();  // its thread is the parent's
    return;
  }
  stops_ = true;
  watcher_->alarm.notify_one();
  watcher_->thread.join();
}

// The memory is ours and only mapped, so the watcher can outlive the driver at a process's exit.
void Relay::start() {
  constexpr int64_t kStep = RelayMailbox::kMaxChunkRows;
  constexpr int64_t kMailboxBytes = sizeof(RelayMailbox) / 4096 * 4096 + 4096;
  const int64_t fitting = kStagingBytes / row_bytes(rows_.format) / kStep * kStep;
  const BlockLayout layout(rows_.format, clamp(fitting, kStep, RelayMailbox::kMaxRows));
  const int64_t bytes = kMailboxBytes + layout.bytes();
  mapping_ = nullptr;  // of an attempt that failed
  memory_ = allocate_host(bytes);
  new (memory_.get()) RelayMailbox{};
  mapping_ = device_.map_host(memory_.get(), bytes);
  if (!mapping_) fail(ENGRAM_ERROR_MEMORY, "could not pin {} bytes of host memory", bytes);
  lock_ = device_.allocate_zeros(sizeof(RelayLock));
  layout.describe(staged_, address_of(memory_) + kMailboxBytes);
  layout.describe(mapped_staged_, address_of(mapping_) + kMailboxBytes);
  watcher_ = std::make_unique<Watcher>();
  try {
    watcher_->thread = std::thread([this] { watch(); });
  } catch (const std::system_error&) {
    watcher_ = nullptr;  // the system allows no more threads, so the kernels steal every chunk
  }
}

void Relay::gather(IntArray ids, const RowView& out, Address ticket, Queue queue) {
  std::call_once(started_, &Relay::start, this);
  threads_ = std::max(1, queue.threads - 1);  // the caller may be spinning in a wait for the GPU
  for (int64_t first = 0; first < out.rows; first += staged_.rows) {
    const auto count = static_cast<int32_t>(std::min(staged_.rows, out.rows - first));
    kernels_.relay({mapped_rows_, mapped_staged_, out, ids, first, count,
                    static_cast<RelayMailbox*>(mapping_.get()),
                    static_cast<RelayLock*>(lock_.get()), ticket.as<RelayTicket>()},
                   queue);
  }
  expects_request_ = true;
  if (watcher_) watcher_->alarm.notify_one();
}

void Relay::watch() {
  uint64_t served = 0;
  Clock::time_point last = Clock::now();
  while (!stops_) {
    const uint64_t request = read_word(mailbox().request, std::memory_order_acquire);
    if (request > served) {
      serve(served = request);
      last = Clock::now();
    } else if (expects_request_) {
      expects_request_ = false;
      last = Clock::now();
    } else if (const auto idle = Clock::now() - last; idle > kSpinTime) {
      std::unique_lock lock(watcher_->mutex);
      watcher_->alarm.wait_for(lock, idle < kBusyTime ? kBusyNap : kIdleNap);
    }
  }
}

// The kernel may end at any time, and the next may then overwrite the ids. That does no harm: any
// id is safe to gather, the flags carry this request's number, and the next request is served only
// once every thread has left this one.
void Relay::serve(uint64_t request) noexcept {
  const Clock::time_point start = Clock::now();
  RelayMailbox& box = mailbox();
  const uint64_t number = request >> RelayMailbox::kCountBits;
  const auto count = static_cast<int32_t>(request - (number << RelayMailbox::kCountBits));
  const int64_t chunk_rows = RelayMailbox::chunk_rows(count);
  const auto has_ended = [&] { return read_word(box.ended) >= number; };
  const auto gather_chunk = [&](int64_t chunk, int /*worker*/) {
    if (has_ended()) return;
    const int64_t begin = chunk * chunk_rows;
    const int64_t end = std::min<int64_t>(begin + chunk_rows, count);
    std::array<int64_t, RelayMailbox::kMaxChunkRows> ids;
    for (int64_t i = begin; i < end; ++i) ids[i - begin] = rows_.first_row + read_word(box.rows[i]);
    const IntArray from_zero{{ids.data(), -bytes_of(DType::kI64, begin)}, sizeof(int64_t)};
    rows_gathered_ += copy_rows(rows_, from_zero, staged_, begin, end, true);
    std::atomic_ref(*box.flag_of(static_cast<int32_t>(chunk)))
        .store(number, std::memory_order_release);
  };
  if (has_ended()) return;
  try {
    parallel_for(threads_, ceil_div(count, chunk_rows), gather_chunk);
  } catch (const std::bad_alloc&) {
    // The kernel steals what is left.
  }
  seconds_spent_ += std::chrono::duration<double>(Clock::now() - start).count();
}

}  // namespace engram
