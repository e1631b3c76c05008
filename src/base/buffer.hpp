#pragma once

#include <memory>

#include "base/portable.hpp"

namespace engram {

/// Owns an allocation. get() is an Address's base.
using Buffer = std::shared_ptr<void>;

inline Address address_of(const Buffer& buffer) { return {buffer.get(), 0}; }

/// Uninitialised host memory, aligned for any vector; on huge pages when it is large.
Buffer allocate_host(int64_t bytes);

}  // namespace engram
