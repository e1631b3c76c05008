#include "batch.hpp"
#include "module.hpp"
#include "source.hpp"

namespace engram::python {
namespace {

Hasher load(nb::handle given, const std::string& device, int32_t threads) {
  const Source source(given);
  const engram_hasher_options options{sizeof(engram_hasher_options), device.c_str(), threads};
  engram_hasher* hasher = nullptr;
  run([&] { return engram_hasher_load(source.get(), &options, &hasher); });
  return {{hasher, {}}};
}

nb::dict info(const Hasher& hasher) {
  engram_hasher_info info{.struct_size = sizeof(engram_hasher_info)};
  check(engram_hasher_get_info(hasher.handle.get(), &info));
  nb::dict fields;
  fields["device"] = info.device;
  fields["cuda_index"] = cuda_index(info.memory, info.device_index);
  fields["order"] = info.order;
  fields["heads"] = info.heads;
  fields["vocab_size"] = info.vocab_size;
  return fields;
}

void hash(const Hasher& hasher, nb::handle input_ids, const nb::dict& fields, nb::handle out,
          Stream stream) {
  const Batch batch(input_ids, fields, stream);
  const Array ids("out", out, stream, Use::kWrite);
  run([&] {
    return engram_hasher_run(hasher.handle.get(), batch.get(), ids.get(), handle_of(stream));
  });
}

void check_faults(const Hasher& hasher, bool waits, Stream stream) {
  engram_hasher* handle = hasher.handle.get();
  run([&] {
    return waits ? engram_hasher_check(handle, handle_of(stream)) : engram_hasher_poll(handle);
  });
}

}  // namespace

void bind_hasher(nb::module_& module) {
  const auto one = nb::arg();
  nb::class_<Hasher>(module, "Hasher")
      .def("info", &info)
      .def("run", &hash, nb::arg().none(), one, one, one)
      .def("check", &check_faults);
  module.def("load_hasher", &load);
}

}  // namespace engram::python
