#include "borrowed.hpp"

#include <atomic>

namespace engram::python {
namespace {

struct Reference {
  Loan loan;
  Reference* next = nullptr;
};

std::atomic<Reference*> returned = nullptr;

void give_back(void* user) {
  auto* reference = static_cast<Reference*>(user);
  reference->next = returned;
  while (!returned.compare_exchange_weak(reference->next, reference)) {
  }
}

}  // namespace

engram_owner Borrowed::owner() { return {give_back, new Reference{shared_from_this()}}; }

void release_returned() {
  if (returned == nullptr) return;
  for (Reference* next = returned.exchange(nullptr); next != nullptr;) {
    const std::unique_ptr<Reference> reference(next);
    next = reference->next;
  }
}

}  // namespace engram::python
