// Arrays that the library uses beyond the call that gave them: a table, a state's slots, a
// workspace.
#pragma once

#include <deque>
#include <memory>

#include "array.hpp"

namespace engram::python {

/// The library may hold the last reference, through a captured graph, and let go of it on a thread
/// without the GIL. So its end is only noted there, and release_returned() does the rest.
class Borrowed : public std::enable_shared_from_this<Borrowed> {
 public:
  /// Null for None.
  const engram_tensor* add(const char* name, nb::handle array, Stream stream, Use use) {
    return arrays_.emplace_back(name, array, stream, use).array.get();
  }

  /// A new reference, for exactly one call of the library.
  engram_owner owner();

  void expect_unmoved() const {
    for (const Named& entry : arrays_) entry.array.expect_unmoved(entry.name);
  }

 private:
  struct Named {
    Named(const char* called, nb::handle object, Stream stream, Use use)
        : name(called), array(called, object, stream, use) {}

    const char* name;
    Array array;
  };

  std::deque<Named> arrays_;  // which never moves its elements
};

/// Null where nothing is borrowed.
using Loan = std::shared_ptr<Borrowed>;

inline void expect_unmoved(const Loan& loan) {
  if (loan) loan->expect_unmoved();
}

}  // namespace engram::python
