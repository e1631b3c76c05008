#pragma once

#include <memory>

#include "engram/engram.hpp"
#include "formats/array.hpp"

namespace engram::cli {

/// An array where the layer uses it in place, so that a call's time holds no copies: in a GPU's
/// own memory, and otherwise on the host.
class Resident {
 public:
  Resident(const Layer& layer, Array array);

  Tensor tensor() const;

  /// Brings the host's copy up to date.
  Array& fetch();

  /// Replaces the contents by those of an array of the same shape and type.
  void assign(const Array& array);

 private:
  Array host_;
  std::string device_;
  std::shared_ptr<engram_buffer> buffer_;  // null when the layer uses host_
};

}  // namespace engram::cli
