#include "engram/checkpoint.h"

#include "module.hpp"
#include "options.hpp"
#include "overlay.hpp"
#include "source.hpp"

namespace engram::python {
namespace {

template <auto kAsk>
std::string describe(nb::handle given) {
  const Source source(given);
  const char* json = nullptr;
  run([&] { return kAsk(source.get(), &json); });
  return json;
}

void synth(const nb::bytes& folder, const std::string& family, const std::string& shape,
           const Text& table_type, int64_t table_bytes, int64_t seed, nb::object on_progress) {
  Progress progress(std::move(on_progress));
  const engram_synth_options options{sizeof(engram_synth_options),
                                     family.c_str(),
                                     shape.c_str(),
                                     text_or_null(table_type),
                                     table_bytes,
                                     static_cast<uint64_t>(seed),
                                     &Progress::report,
                                     &progress};
  const char* path = folder.c_str();
  progress.run([&] { return engram_checkpoint_synth(path, &options); });
}

nb::tuple convert(nb::handle given, const nb::bytes& target, const Text& table_type, bool overwrite,
                  nb::handle to_merge, const std::string& device, nb::object on_progress) {
  const Source source(given);
  const OverlayList overlays(to_merge);
  Progress progress(std::move(on_progress));
  const engram_convert_options options{sizeof(engram_convert_options),
                                       text_or_null(table_type),
                                       overwrite ? 1 : 0,
                                       &Progress::report,
                                       &progress,
                                       overlays.get(),
                                       device.c_str()};
  engram_convert_report report{sizeof(engram_convert_report)};
  const char* name = target.c_str();
  progress.run([&] { return engram_checkpoint_convert(source.get(), name, &options, &report); });
  return nb::make_tuple(report.relative_error, report.max_error, report.source_table_bytes,
                        report.target_table_bytes, report.overlay_error);
}

}  // namespace

void bind_checkpoint(nb::module_& module) {
  const auto one = nb::arg();
  const auto maybe = nb::arg().none();
  module.def("inspect", &describe<engram_checkpoint_inspect>);
  module.def("checkpoint_files", &describe<engram_checkpoint_files>);
  module.def("synth", &synth, one, one, one, maybe, one, one, maybe);
  module.def("convert", &convert, one, one, maybe, one, one, one, maybe);
}

}  // namespace engram::python
