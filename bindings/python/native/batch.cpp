#include "batch.hpp"

#include <string_view>

namespace engram::python {
namespace {

struct Field {
  std::string_view name;
  const engram_tensor* engram_batch::*member;
};

// NOLINTNEXTLINE(bugprone-macro-parentheses): the argument is a member's name
#define ENGRAM_FIELD(name, ...) {#name, &engram_batch::name},
constexpr Field kFields[] = {ENGRAM_BATCH_FIELDS(ENGRAM_FIELD, ENGRAM_BATCH_SKIP, ENGRAM_FIELD)};
#undef ENGRAM_FIELD

constexpr size_t field_named(std::string_view name) {
  size_t field = 0;
  while (field < std::size(kFields) && kFields[field].name != name) ++field;
  return field;
}

[[noreturn]] void fail_type(const char* format, nb::handle value) {
  PyErr_Format(PyExc_TypeError, format, value.ptr());
  throw nb::python_error();
}

}  // namespace

Batch::Batch(nb::handle input_ids, const nb::dict& fields, Stream stream) {
  set_array(field_named("input_ids"), input_ids, stream);
  for (const auto [name, value] : fields) set(name, value, stream);
}

void Batch::set_array(size_t field, nb::handle value, Stream stream) {
  if (value.is_none()) return;
  batch_.*kFields[field].member =
      arrays_[field].emplace(kFields[field].name.data(), value, stream).get();
}

void Batch::set(nb::handle name, nb::handle value, Stream stream) {
  const std::string_view text = nb::borrow<nb::str>(name).c_str();
  if (const size_t field = field_named(text); field < std::size(kFields)) {
    return set_array(field, value, stream);
  }
  if (text != "state" && text != "snapshot") fail_type("%U: a batch has no such argument", name);
  if (value.is_none()) return;
  if (text == "state") {
    if (!nb::try_cast(nb::getattr(value, "_native", nb::none()), state_) || state_ == nullptr) {
      fail_type("state: %U is not a State from new_state", value.type().attr("__name__"));
    }
    batch_.state = state_->get();
    return;
  }
  if ((!nb::isinstance<nb::tuple>(value) && !nb::isinstance<nb::list>(value)) ||
      nb::len(value) != 2) {
    fail_type("snapshot: %R is not a pair (targets, offsets)", value);
  }
  set_array(field_named("snapshot_targets"), nb::object(value[0]), stream);
  set_array(field_named("snapshot_offsets"), nb::object(value[1]), stream);
}

}  // namespace engram::python
