#include "engram/checkpoint.h"

#include "backends/cpu/table/decode.hpp"
#include "backends/registry/devices.hpp"
#include "c_api/boundary.hpp"
#include "c_api/handles.hpp"
#include "c_api/source.hpp"
#include "checkpoint/write/convert.hpp"
#include "checkpoint/write/source_guard.hpp"
#include "checkpoint/write/synth.hpp"

namespace {

using engram::guarded;
using engram::read_struct;
using engram::required;
using engram::text_or_empty;

engram::RowDecoder fastest_decoder(engram::Encoding encoding) {
  return engram::cpu::row_decoder(engram::cpu::default_isa(), encoding);
}

}  // namespace

engram_status engram_checkpoint_inspect(const engram_source* source, const char** json) {
  return guarded([&] {
    thread_local std::string text;
    const char*& result = required("json", json);
    text = engram::inspect_checkpoint(engram::to_source(source));
    result = text.c_str();
  });
}

engram_status engram_checkpoint_files(const engram_source* source, const char** json) {
  return guarded([&] {
    thread_local std::string text;
    const char*& result = required("json", json);
    text = engram::list_checkpoint_files(engram::to_source(source), engram::to_download(source));
    result = text.c_str();
  });
}

engram_status engram_checkpoint_check_output(const engram_source* source, const char* path) {
  return guarded([&] {
    engram::expect_apart_from_source(engram::to_source(source).path, &required("path", path));
  });
}

engram_status engram_checkpoint_synth(const char* folder, const engram_synth_options* options) {
  return guarded([&] {
    const auto in = options == nullptr ? engram_synth_options{} : read_struct("options", options);
    engram::synth_checkpoint(&required("folder", folder), {text_or_empty(in.family),
                                                           text_or_empty(in.shape),
                                                           text_or_empty(in.table_type),
                                                           in.table_bytes,
                                                           in.seed,
                                                           {in.progress, in.progress_user}});
  });
}

engram_status engram_checkpoint_convert(const engram_source* source, const char* target,
                                        const engram_convert_options* options,
                                        engram_convert_report* report) {
  return guarded([&] {
    const auto in = options == nullptr ? engram_convert_options{} : read_struct("options", options);
    const auto new_search = [backend = engram::to_backend(in.device)](int bits, int width) {
      return engram::new_trellis_search(*backend, bits, width);
    };
    const engram::RequantizeOptions rows{
        fastest_decoder, new_search, {}, {in.progress, in.progress_user}};
    engram::ConvertOptions how{rows, in.overwrite != 0, engram::to_overlays(in.overlays)};
    if (in.table_type != nullptr) how.rows.table_type = in.table_type;
    if (report != nullptr) engram::write_struct("report", report, {});  // fails before the work
    const engram::ConvertReport done =
        engram::convert_checkpoint(engram::to_source(source), &required("target", target), how);
    if (report == nullptr) return;
    engram::write_struct("report", report,
                         {0, done.relative_error, done.max_error, done.source_table_bytes,
                          done.target_table_bytes, done.overlay_error});
  });
}
