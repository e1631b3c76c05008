#include "commands/run_files.hpp"

#include "engram/checkpoint.h"
#include "engram/tensor.hpp"
#include "formats/ids.hpp"
#include "formats/npy.hpp"
#include "layer/floats.hpp"
#include "system/files.hpp"

namespace engram::cli {
namespace {

void expect_hidden_start(std::string_view start) {
  if (const engram_dtype dtype = npy_dtype(start); !is_float(dtype)) {
    refuse("the array holds {}, but a hidden state is floating-point", engram_dtype_name(dtype));
  }
}

Array parse_hidden(std::string contents) {
  expect_hidden_start(contents);
  Array hidden = parse_npy(std::move(contents));
  if (hidden.dtype == ENGRAM_FLOAT64) return to_float(std::move(hidden), ENGRAM_FLOAT32);
  return hidden;
}

std::optional<Output> open_output(const std::string& path, const RunOptions& options) {
  if (path.empty()) return {};
  const engram_source source = options.layer.source.get();
  check(engram_checkpoint_check_output(&source, path.c_str()));
  if (const Source table{options.layer.table_from}; !table.path.empty()) {
    const engram_source other = table.get();
    check(engram_checkpoint_check_output(&other, path.c_str()));
  }
  Output output(path);
  std::vector inputs{std::pair("--ids", options.ids), std::pair("--hidden", options.hidden),
                     std::pair("--tokenizer", options.tokenizer)};
  for (const std::string& overlay : options.layer.overlays)
    inputs.emplace_back("--overlay", overlay);
  for (const auto& [option, input] : inputs) {
    if (output.overwrites(input)) {
      refuse("{}: this is the file of {}, but the output must be another", path, option);
    }
  }
  return output;
}

}  // namespace

Array read_ids(const std::string& argument) {
  const bool is_plain = argument.find_first_not_of("0123456789-,; \t\r\n") == std::string::npos;
  if (argument == "-" || exists(argument)) {
    if (argument != "-" && is_plain) {
      refuse("--ids: '{0}' is both a file and a list; write './{0}' or '[{0}]'", argument);
    }
    return parse_file(argument, expect_ids_start, parse_ids);
  }
  if (!is_plain && !is_bracketed(argument)) {
    refuse("--ids: '{:.200}' is neither a file nor a list of integers", argument);
  }
  return read_named("--ids", [&] { return parse_ids(argument); });
}

Array read_hidden(const std::string& path) {
  return parse_file(path, expect_hidden_start, parse_hidden);
}

Vocabulary read_vocabulary(std::string path, const Source& source) {
  if (path.empty()) {
    path = folder_of(source.path) + "tokenizer.json";
    if (!exists(path)) return {};
  }
  return parse_file(path, expect_vocabulary_start, parse_vocabulary);
}

RunOutputs::RunOutputs(const RunOptions& options)
    : result(open_output(options.output, options)), report(open_output(options.report, options)) {
  if (result && report && result->collides_with(*report)) {
    refuse("{}: --output and --report need a file each", options.report);
  }
}

bool RunOutputs::use_standard_output() const {
  return (result && result->is_standard_output()) || (report && report->is_standard_output());
}

}  // namespace engram::cli
