// Overlays in files. Every later release must open these; docs/overlays.md defines them.
#pragma once

#include "description/overlay.hpp"

namespace engram {

class Container;

constexpr const char* kOverlayKey = "flash_engram_overlay";  // in the safetensors metadata

/// Our safetensors file, or ENGRAFT's .pleo.
Overlay load_overlay(const std::string& path);

/// The name appears only once the file is whole. It never replaces a model's weights.
void save_overlay(const Overlay& overlay, const std::string& path);

/// The last words of the names of a table's own additions: their ids, and their values. The first
/// pair is a model's trainable parameter.
constexpr const char* kOwnOverlayNames[][2] = {{".trained_ids", ".trained_delta"},
                                               {".overlay_ids", ".overlay_delta"}};

/// What a checkpoint has under those names beside the table `stem`. Call it before reading the
/// table, which refuses tensors that nobody has taken.
Overlay read_own_overlay(const Container& container, const std::string& stem, int32_t width);

}  // namespace engram
