#include "base/buffer.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>

#include "base/error.hpp"

namespace engram {

Buffer allocate_host(int64_t bytes) {
  constexpr int64_t kHugePage = 2 << 20;
  const bool huge = bytes >= 2 * kHugePage;
  void* data = nullptr;
  if (posix_memalign(&data, huge ? kHugePage : 256, std::max<int64_t>(bytes, 1)) != 0) {
    fail(ENGRAM_ERROR_MEMORY, "could not allocate {} bytes of host memory", bytes);
  }
  if (huge) madvise(data, bytes, MADV_HUGEPAGE);  // a hint: small pages work too
  return {data, std::free};
}

}  // namespace engram
