#pragma once

#include <memory>
#include <vector>

#include "engram/overlay.h"
#include "errors.hpp"

namespace engram::python {

struct Overlay {
  std::shared_ptr<engram_overlay> handle;
};

/// A Python sequence of overlays as a list of the C interface.
class OverlayList {
 public:
  OverlayList(nb::handle sequence);  // NOLINT(google-explicit-constructor): for LoadOptions

  engram_overlay* const* get() const { return handles_.data(); }

 private:
  std::vector<Overlay> owners_;
  std::vector<engram_overlay*> handles_;
};

}  // namespace engram::python
