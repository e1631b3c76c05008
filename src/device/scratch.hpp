// The temporary memory of a call. Kernels own none: they carve their arrays out of a workspace.
#pragma once

#include <vector>

#include "device/memory.hpp"

namespace engram {

/// Of every array that is carved: what cuBLASLt and a WebGPU binding ask for.
constexpr int64_t kScratchAlignment = 256;

/// Blocks of one kind of memory. Blocks are only ever added, so an address holds as long as the
/// arena does, which a captured graph relies on.
class Arena {
 public:
  enum class Kind : uint8_t { kDevice, kHost, kPinned };

  struct Block {
    Buffer owner;
    Address data;
    int64_t bytes;
  };

  Arena(Memory& memory, Kind kind) : memory_(memory), kind_(kind) {}

  /// The first block, of the size that a plan gave or in the caller's memory.
  void begin_with(int64_t bytes);
  void begin_with(Block block) { blocks_.push_back(std::move(block)); }

  /// Block `index`. The one after the last is allocated, with room for `bytes` or more.
  const Block& block(size_t index, int64_t bytes);

  int64_t allocated_bytes() const { return planned_bytes_ + added_bytes_; }

 private:
  void add(int64_t bytes);

  Memory& memory_;
  Kind kind_;
  std::vector<Block> blocks_;
  int64_t planned_bytes_ = 0;
  int64_t added_bytes_ = 0;
};

struct Arenas {
  explicit Arenas(Memory& memory)
      : device(memory, Arena::Kind::kDevice),
        host(memory, Arena::Kind::kHost),
        pinned(memory, Arena::Kind::kPinned) {}

  Arena device;
  Arena host;
  Arena pinned;
};

/// A position in a workspace, from which uninitialised arrays are taken one after the other.
///
/// One function both plans and carves: without arenas, a Scratch only adds up the bytes. And a
/// copy that takes the same sizes again gets the same addresses, without allocating. That is how
/// the two halves of a prefetch find the same arrays.
class Scratch {
 public:
  explicit Scratch(Place place = {}, Arenas* arenas = nullptr)
      : arenas_(arenas), is_host_(place.is_host()) {}

  Address device(int64_t bytes) { return take(device_, &Arenas::device, bytes); }
  Address host(int64_t bytes) {
    return is_host_ ? device(bytes) : take(host_, &Arenas::host, bytes);
  }
  Address pinned(int64_t bytes) {
    return is_host_ ? device(bytes) : take(pinned_, &Arenas::pinned, bytes);
  }

  /// Not on WebGPU, whose addresses are no pointers.
  template <class T>
  T* device_array(int64_t count) {
    return device(count * int64_t{sizeof(T)}).template as<T>();
  }
  template <class T>
  T* host_array(int64_t count) {
    return host(count * int64_t{sizeof(T)}).template as<T>();
  }

  // What has been taken so far.
  int64_t device_bytes() const { return device_.taken; }
  int64_t bytes() const { return device_.taken + host_.taken + pinned_.taken; }

 private:
  struct Cursor {
    size_t block = 0;
    int64_t offset = 0;
    int64_t taken = 0;
  };

  Address take(Cursor& cursor, Arena Arenas::*arena, int64_t bytes);

  Arenas* arenas_;
  bool is_host_;
  Cursor device_;
  Cursor host_;
  Cursor pinned_;
};

}  // namespace engram
