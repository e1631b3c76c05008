#pragma once

#include "checkpoint/checkpoint.hpp"
#include "checkpoint/needed_files.hpp"
#include "engram/source.h"

namespace engram {

CheckpointSource to_source(const engram_source* given);
Download to_download(const engram_source* given);

}  // namespace engram
