// What a GPU's kernel and the host's threads share while they gather rows of a host table together.
// relay.hpp describes the protocol. This file is compiled for both.
#pragma once

#include "base/portable.hpp"

namespace engram {

/// In host memory that the GPU has mapped. Each word has one writer.
struct RelayMailbox {
  static constexpr int kCountBits = 20;
  static constexpr int32_t kMaxRows = 1 << 17;  // of one request
  static constexpr int32_t kMaxChunkRows = 128;
  static constexpr int32_t kReaders = 128;  // of the GPU's blocks; chunk c is reader c % kReaders's
  static constexpr int32_t kChunksEach = kMaxRows / kMaxChunkRows / kReaders;
  static constexpr uint32_t kNotHeld = UINT32_MAX;

  /// A multiple of 32, so that a chunk starts at a multiple of 16 bytes in every plane.
  ENGRAM_HD static int32_t chunk_rows(int32_t count) {
    if (count <= 8192) return 32;
    return count <= 32768 ? 64 : kMaxChunkRows;
  }

  /// A reader's flags lie together, so that one read over the bus gets them all.
  ENGRAM_HD uint64_t* flag_of(int32_t chunk) { return &done[chunk % kReaders][chunk / kReaders]; }

  // By the GPU.
  alignas(128) uint64_t request;         // its number from 1, above kCountBits of its count of rows
  uint64_t ended;                        // the number of the last request that needs nothing more
  alignas(128) uint32_t rows[kMaxRows];  // counted from the table's first

  // By the host: the number of the request whose rows a chunk of the staging buffer holds.
  alignas(128) uint64_t done[kReaders][kChunksEach];
};

/// In the GPU's memory, and zero at first. Calls on several streams take turns with it.
struct RelayLock {
  unsigned long long requests;
  uint32_t held;
};

/// In the GPU's memory: what the blocks of one request share.
struct RelayTicket {
  uint64_t number;  // 0 if another call has the mailbox, so that this one reads all rows in place
  uint32_t published;  // blocks
  uint32_t stolen;     // chunks
  uint32_t exited;     // blocks
};

}  // namespace engram
