#pragma once

#include "checkpoint/checkpoint.hpp"
#include "engram/source.h"

namespace engram {

CheckpointSource to_source(const engram_source* given);

}  // namespace engram
