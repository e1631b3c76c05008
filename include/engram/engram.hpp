// FlashEngram for C++: the C interface with owning handles and exceptions.
#pragma once

#include "engram/engram.h"
#include "engram/hasher.hpp"
#include "engram/layer.hpp"
#include "engram/ops.hpp"
#include "engram/overlay.hpp"
#include "engram/table.hpp"
#include "engram/tensor.hpp"
