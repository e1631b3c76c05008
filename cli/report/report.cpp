#include "report/report.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "formats/units.hpp"

namespace engram::cli {
namespace {

// The policy forbids scripts and every request, whatever a token's text might be.
constexpr std::string_view kHead = R"(<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Engram gates</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1a1a1a; background: #fff; margin: 2rem; }
h1 { margin-bottom: 0; }
h3 { margin: 0 0 .5rem; }
small, .aside { color: #555; font-weight: normal; }
.notice { border-left: 4px solid #1c4e80; padding: .4rem .8rem; background: #eef4fa; }
td, th { padding: .1rem 1rem .1rem 0; text-align: left; font-weight: normal; }
td.time { text-align: right; white-space: nowrap; }
tr:last-child > * { font-weight: bold; }
td.bar { width: 22rem; }
td.bar div { height: .8rem; min-width: 1px; background: #1c4e80; }
.scale { display: inline-block; width: 10rem; height: .8rem; outline: 1px solid #ccc;
  background: linear-gradient(90deg, #fff, rgb(255 110 30)); }
.streams { display: grid; grid-template-columns: repeat(auto-fit, minmax(18rem, 1fr)); gap: 1.5rem; }
.text { white-space: pre-wrap; overflow-wrap: anywhere; line-height: 1.7; margin: 0 0 1.2rem; }
.text span { background: rgb(255 110 30 / var(--gate)); border-right: 1px solid #fff;
  padding: .1em 0; unicode-bidi: isolate; }
.text span:hover { outline: 2px solid #1a1a1a; }
</style>
)";

std::string escape(std::string_view text) {
  std::string html;
  for (const char letter : text) {
    switch (letter) {
      case '&': html += "&amp;"; break;
      case '<': html += "&lt;"; break;
      case '>': html += "&gt;"; break;
      case '\n': html += "↵\n"; break;
      default:
        const auto byte = static_cast<uint8_t>(letter);
        html += byte < ' ' && letter != '\t' ? fmt::format("\\x{:02X}", byte) : std::string{letter};
    }
  }
  return html;
}

std::string stage_table(const std::vector<Stage>& stages) {
  const double longest = std::ranges::max(stages, {}, &Stage::seconds).seconds;
  std::string html = "<h2>Time of each stage</h2>\n<table>\n";
  for (const Stage& stage : stages) {
    html += fmt::format(
        R"(<tr><th>{}<td class="time">{}<td class="bar"><div style="width:{:.1f}%"></div>)",
        stage.name, seconds_text(stage.seconds), 100 * stage.seconds / longest);
  }
  return html +
         "</table>\n<p class=\"aside\">Wall times with the rows already cached. Each stage ran "
         "alone, and the projection's time is a difference of two calls, so the stages need not "
         "add up to the whole.</p>\n";
}

/// All tokens, shaded by one stream's gates. Each sequence is a paragraph.
std::string stream_section(const Report& report, int64_t stream) {
  const auto ids = report.ids.as<int64_t>();
  const int64_t length = report.ids.shape.back();
  std::string text;
  double sum = 0;
  for (int64_t token = 0; token < std::ssize(ids); ++token) {
    const float gate = report.gates.as<float>()[token * report.gates.shape.back() + stream];
    const auto found = report.vocabulary.find(ids[token]);
    sum += gate;
    if (token % length == 0) text += R"(<p class="text">)";
    text += fmt::format(
        R"(<span style="--gate:{0:.3f}" title="position {1}, id {2}, gate {0:.3f}">{3}</span>)",
        gate, token % length, ids[token],
        found == report.vocabulary.end() ? fmt::format(" {} ", ids[token]) : escape(found->second));
  }
  return fmt::format("<section><h3>Stream {} <small>mean {:.3f}</small></h3>{}</section>\n", stream,
                     sum / ids.size(), text);
}

}  // namespace

std::string render(const Report& report) {
  std::string html(kHead);
  html += fmt::format("<h1>Engram gates</h1>\n<p class=\"aside\">{}; {} tokens</p>\n",
                      escape(report.title), count_text(report.ids.size()));
  html += stage_table(report.stages);
  html +=
      "<h2>Gate of each token</h2>\n<p>How much of its n-grams' memory a token adds to a stream: "
      "0 <span class=\"scale\"></span> 1. Point at a token for its figures.</p>\n";
  if (!report.real_hidden) {
    html +=
        "<p class=\"notice\">The hidden state was zeros or random, so these gates say nothing "
        "about the model. Pass the layer's real input with <code>--hidden</code>.</p>\n";
  }
  html += "<div class=\"streams\">\n";
  for (int64_t stream = 0; stream < report.gates.shape.back(); ++stream) {
    html += stream_section(report, stream);
  }
  return html + "</div>\n</html>\n";
}

}  // namespace engram::cli
