/* FlashEngram's C interface. */
#ifndef ENGRAM_ENGRAM_H
#define ENGRAM_ENGRAM_H

#include "engram/base.h"
#include "engram/checkpoint.h"
#include "engram/hasher.h"
#include "engram/layer.h"
#include "engram/memory.h"
#include "engram/ops.h"
#include "engram/overlay.h"
#include "engram/state.h"
#include "engram/stored_rows.h"
#include "engram/table.h"
#include "engram/webgpu.h"

#endif
