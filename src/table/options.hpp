#pragma once

#include <array>
#include <optional>
#include <string>

#include "base/progress.hpp"

namespace engram {

/// Where a table's rows are to live. engram_table_options says what each means.
struct TableOptions {
  std::string placement = "auto";  // or "device", "host", "disk"
  int32_t shard_rank = 0;
  int32_t shard_count = 1;
  int64_t cache_bytes = 0;
  std::string shared_name;
  Progress progress;
  int threads = 1;
  std::optional<std::array<int64_t, 2>> row_range;  // first and end, in place of the shard
  const char* placement_argument = "table";         // what the caller's interface calls it
};

}  // namespace engram
