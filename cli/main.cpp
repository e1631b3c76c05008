#include <CLI/CLI.hpp>
#include <csignal>
#include <cstdio>

#include "commands/commands.hpp"
#include "formats/refuse.hpp"
#include "system/interrupt.hpp"

namespace engram::cli {
namespace {

constexpr int kFailure = 1;
constexpr int kUsage = 2;

/// Adds a command, and returns it with the options that it will be run with.
template <class Options>
std::pair<CLI::App&, Options&> add_command(CLI::App& app, const char* name, const char* help,
                                           void (*body)(const Options&)) {
  const auto options = std::make_shared<Options>();
  return {*app.add_subcommand(name, help)->callback([=] { body(*options); }), *options};
}

/// The help then shows the default.
template <class T>
CLI::Option* add_default(CLI::App& app, const char* name, T& value, const char* help) {
  return app.add_option(name, value, help)->capture_default_str();
}

/// An empty path, as an unset shell variable gives, must not pass for an option that was left out.
CLI::Option* add_path(CLI::App& app, const char* name, std::string& path, const char* help) {
  return app.add_option(name, path, help)->check([](const std::string& given) {
    return std::string(given.empty() ? "the path is empty" : "");
  });
}

CLI::Option* add_source(CLI::App& app, Source& source, const char* name = "PATH") {
  app.add_option("--layer", source.layer, "The decoder layer, from 0, if there are several");
  return add_path(app, name, source.path, "A checkpoint's folder or file");
}

/// Inspecting does not depend on this.
void add_norms(CLI::App& app, Source& source) {
  app.add_option_function<bool>(
         "--zero-centered-norms", [&source](bool yes) { source.zero_centered_norms = yes; },
         "For a file that does not tell: whether its norms' factors are 1 + w")
      ->check(CLI::IsMember({"yes", "no", "true", "false"}));
}

void add_overlays(CLI::App& app, std::vector<std::string>& paths, const char* help) {
  app.add_option("--overlay", paths, help)->allow_extra_args(false);
}

CLI::Option* add_ids(CLI::App& app, std::string& ids) {
  return app.add_option(
      "--ids", ids,
      "A .npy file, a list in brackets, or integers separated by commas or white space; given "
      "directly, in a file, or as - for standard input");
}

CLI::Option* add_layer(CLI::App& app, LayerOptions& layer) {
  add_default(app, "--device", layer.device,
              "cpu, cuda, cuda:N, webgpu, reference, or auto for CUDA where there is one");
  app.add_option("--dtype", layer.dtype, "float32, bfloat16 or float16");
  add_default(app, "--table", layer.table, "Where the rows live: auto, device, host or disk");
  add_default(app, "--projection", layer.projection, "fp8 trades accuracy for speed");
  app.add_option("--threads", layer.threads, "CPU threads; by default, all that may be used");
  add_overlays(app, layer.overlays, "A file of changed rows; may be given several times");
  add_norms(app, layer.source);
  auto* source = add_source(app, layer.source);
  auto* from = add_path(app, "--table-from", layer.table_from,
                        "A file or a checkpoint with the table, in place of PATH's own");
  app.add_option("--table-tensor", layer.table_tensor, "Its tensor there, if that has several")
      ->needs(from->needs(source));
  return source;
}

void add_inspect(CLI::App& parent) {
  auto [app, options] =
      add_command(parent, "inspect", "Show a checkpoint's layers and the memory needed", inspect);
  add_source(app, options.source)->required();
  app.add_flag("--json", options.json, "Print JSON");
}

void add_run(CLI::App& parent) {
  auto [app, options] = add_command(parent, "run", "Run the layer on token ids", run);
  add_layer(app, options.layer)->required();
  add_ids(app, options.ids)->required();
  auto* hidden = add_path(app, "--hidden", options.hidden, "A .npy file; by default, zeros");
  app.add_option("--random-hidden", options.hidden_seed, "A random hidden state, from this seed")
      ->excludes(hidden);
  add_path(app, "-o,--output", options.output, "Write the result as a .npy file");
  auto* report = add_path(app, "--report", options.report, "Write an HTML page of the gates");
  add_path(app, "--tokenizer", options.tokenizer, "The tokenizer.json for the report's text")
      ->needs(report);
  add_default(app, "--repeat", options.repeat, "Run this often, and give the median time")
      ->check(CLI::Range(1, 1'000'000));
  app.add_flag("--compare", options.compare, "Print the error against the plain implementation");
}

void add_synth(CLI::App& parent) {
  auto [app, options] = add_command(parent, "synth", "Write a seeded random checkpoint", synth);
  app.add_option("FOLDER", options.folder, "New, empty, or written by synth before")->required();
  add_default(app, "--family", options.family, "qwen, qwen4-35b, deepseek or hy4");
  add_default(app, "--shape", options.shape, "real, or small for a narrow layer");
  app.add_option("--table-type", options.table_type, "fp8, mxfp8, nvfp4, mxfp4 or bf16");
  app.add_option("--table-size", options.table_bytes, "By default 1GB, or 1MB if small")
      ->transform(CLI::AsSizeValue(true));
  add_default(app, "--seed", options.seed, "Equal seeds give equal files");
}

void add_convert(CLI::App& parent) {
  auto [app, options] =
      add_command(parent, "convert", "Write the layer alone, with its table requantized", convert);
  add_source(app, options.source, "SOURCE")->required();
  app.add_option("TARGET", options.target, "The safetensors file to write")->required();
  app.add_option(
      "--table-type", options.table_type,
      "fp8, mxfp8, nvfp4, mxfp4, bf16 or trellis2 to trellis8; by default, the source's");
  add_default(app, "--device", options.device,
              "What searches for trellis codes: cpu, cuda, cuda:N or auto");
  app.add_option("--tensor", options.tensor,
                 "The name of a matrix to write, in place of the layer");
  add_overlays(app, options.overlays, "A file of changed rows, to merge into the table");
  add_norms(app, options.source);
  app.add_flag("--overwrite", options.overwrite, "Replace TARGET if it exists");
}

void add_overlay(CLI::App& parent) {
  auto [app, options] = add_command(
      parent, "overlay", "Show an overlay, and which tokens read its rows", show_overlay);
  add_path(app, "OVERLAY", options.overlay, "An overlay's file")->required();
  auto* checkpoint = add_source(app, options.source);
  auto* ids = add_ids(app, options.ids)->needs(checkpoint);
  add_path(app, "--tokenizer", options.tokenizer, "The tokenizer.json for the tokens' text")
      ->needs(ids);
  app.add_flag("--json", options.json, "Print JSON");
}

void add_bench(CLI::App& parent) {
  auto [app, options] = add_command(
      parent, "bench", "Time a checkpoint's layer, or a random one of Qwen's shape", bench);
  add_layer(app, options.layer);
  const auto add_sizes = [](CLI::Option* option) {
    option->delimiter(',')->allow_extra_args(false)->check(CLI::Range(1, 1 << 24));
  };
  add_sizes(add_default(app, "--decode", options.decode, "Numbers of sequences, of one token"));
  add_sizes(add_default(app, "--prefill", options.prefill, "Numbers of tokens, of one sequence"));
  add_default(app, "--seconds", options.seconds, "Time spent on each case")
      ->check(CLI::Range(0.0, 3600.0));
  app.add_flag("--json", options.json, "Print JSON");
}

int dispatch(int argc, char** argv) {
  CLI::App app("FlashEngram: the Engram layer of language models", "engram");
  app.set_version_flag("--version", engram_version());
  app.require_subcommand(0, 1);
  for (const auto add : {add_inspect, add_run, add_synth, add_convert, add_overlay, add_bench}) {
    add(app);
  }
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kUsage;
  }
  if (app.get_subcommands().empty()) {
    fputs(app.help().c_str(), stderr);
    return kUsage;
  }
  if (fflush(stdout) != 0 || ferror(stdout) != 0) refuse("could not write to standard output");
  return 0;
}

}  // namespace
}  // namespace engram::cli

int main(int argc, char** argv) {
  signal(SIGXFSZ, SIG_IGN);  // a write past the limit then fails, and its file is removed
  int status = engram::cli::kFailure;
  try {
    status = engram::cli::dispatch(argc, argv);
  } catch (const std::bad_alloc&) {
    fputs("engram: out of memory\n", stderr);
  } catch (const std::exception& error) {
    fprintf(stderr, "engram: %s\n", error.what());
  }
  engram::cli::finish_interrupt();
  return status;
}
