// Whether a file's norm weights are whole factors, or the w of a factor 1 + w.
#pragma once

#include <optional>
#include <string>

#include "description/mixer.hpp"

namespace engram {

/// What a file tells about its norms.
struct NormMark {
  bool zero_centered;    // the 1 is still to be added
  const char* evidence;  // for a message
};

inline NormMark whole_by_format() { return {false, "its format"}; }

/// Adds the 1 where it is missing. The file's mark decides, or else the caller's `zero_centered`,
/// or else the weights' mean if that is near the released model's. Throws if none of them does, and
/// if the caller contradicts the mark.
void make_norms_whole(MixerDescription& mixer, const std::optional<NormMark>& mark,
                      std::optional<bool> zero_centered, const std::string& path);

}  // namespace engram
