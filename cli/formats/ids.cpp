#include "formats/ids.hpp"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <nlohmann/json.hpp>

#include "formats/npy.hpp"
#include "formats/refuse.hpp"

namespace engram::cli {
namespace {

using nlohmann::json;

constexpr std::string_view kSeparators = " \t\r\n\v\f,;";
constexpr std::string_view kBlanks = " \t\r\n\v\f";
constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";

/// numpy.savetxt and spreadsheets write whole numbers as floating-point ones.
bool is_whole(double value) { return value == std::trunc(value) && std::abs(value) < 0x1p53; }

/// A short, printable form of what was found.
std::string quote(std::string_view word) {
  return json(word.substr(0, 32)).dump(-1, ' ', true, json::error_handler_t::replace);
}

/// The word that `text` begins with. Within quotes, a separator does not end it.
std::string_view first_word(std::string_view text) {
  const size_t closing = text.starts_with('"') ? text.find('"', 1) : text.npos;
  return text.substr(0, text.find_first_of(kSeparators, closing == text.npos ? 0 : closing));
}

/// Without its quotes and the blanks inside them, unless that would leave nothing.
std::string_view unquoted(std::string_view word) {
  if (word.size() < 2 || !word.starts_with('"') || !word.ends_with('"')) return word;
  const auto inside = word.substr(1, word.size() - 2);
  const size_t first = inside.find_first_not_of(" \t");
  if (first == inside.npos) return word;
  return inside.substr(first, inside.find_last_not_of(" \t") + 1 - first);
}

/// Spreadsheets and PyTorch write 248319 as 2.4832e+05. numpy.savetxt gives all digits.
bool lacks_digits(std::string_view word, double value) {
  const size_t exponent = word.find_first_of("eE");
  if (exponent == word.npos) return false;
  const auto digits =
      std::ranges::count_if(word.substr(0, exponent), [](char c) { return c >= '0' && c <= '9'; });
  return std::abs(value) >= std::pow(10.0, digits);
}

int64_t parse_id(std::string_view word, int64_t line) {
  if (word == "...") {
    refuse("line {}: \"...\" stands for ids that were not printed; use tolist() or numpy.save",
           line);
  }
  double value = 0;
  const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), value);
  if (error != std::errc{} || end != word.data() + word.size() || !is_whole(value)) {
    refuse("line {}: {} is not a token id; expected integers separated by commas or white space",
           line, quote(word));
  }
  // "12,000" would pass as two ids, and "12.000" as twelve.
  if (word.ends_with(".000") || (word.size() == 3 && word.starts_with('0') && word[1] != '.')) {
    refuse("line {}: {} looks like part of a number with thousands separators; leave them out",
           line, quote(word));
  }
  if (lacks_digits(word, value)) {
    refuse("line {}: {} may have been rounded; write all of an id's digits", line, quote(word));
  }
  return static_cast<int64_t>(value);
}

/// Whether the separators before an id leave a cell of its line empty. Skipping that cell would
/// shift every later n-gram.
bool holds_empty_cell(std::string_view gap, bool first_id) {
  const size_t line_end = gap.find_last_of("\r\n");
  const bool starts_line = first_id || line_end != std::string_view::npos;
  const auto commas = std::ranges::count_if(gap.substr(line_end + 1),
                                            [](char mark) { return mark == ',' || mark == ';'; });
  return commas > (starts_line ? 0 : 1);
}

Array parse_words(std::string_view text) {
  std::vector<int64_t> ids;
  int64_t line = 1;
  for (size_t start = 0; (start = text.find_first_not_of(kSeparators)) != std::string_view::npos;) {
    const auto gap = text.substr(0, start);
    line += std::ranges::count(gap, '\n');
    if (holds_empty_cell(gap, ids.empty()))
      refuse("line {}: an id is missing before a comma", line);
    const auto word = first_word(text.substr(start));
    ids.push_back(parse_id(unquoted(word), line));
    text.remove_prefix(start + word.size());
  }
  return Array::of(ids, {std::ssize(ids)});
}

/// What NumPy's and PyTorch's repr put before the first bracket; empty if there is none.
std::string_view call_before(std::string_view text) {
  for (const std::string_view call : {"array(", "tensor("}) {
    if (text.starts_with(call)) return call;
  }
  return {};
}

/// A list of ids, or of lists of them. NumPy prints no commas, and Python allows a last one.
class BracketReader {
 public:
  explicit BracketReader(std::string_view text) : rest_(text) {}

  Array read() {
    skip_blanks();
    const auto call = call_before(rest_);
    rest_.remove_prefix(call.size());
    expect('[');
    Shape shape;
    if (next_is('[')) {
      shape = {0, 0};
      read_items([&] { read_sequence(shape); });
    } else {
      shape = {read_ids()};
    }
    if (!call.empty()) {
      rest_.remove_prefix(std::min(rest_.find_first_of("[)"), rest_.size()));  // the keywords
      expect(')');
    }
    skip_blanks();
    if (!rest_.empty()) refuse("line {}: {} follows the end of the list", line_, quote(rest_));
    return Array::of(ids_, shape);
  }

 private:
  void skip_blanks() {
    const auto blanks = rest_.substr(0, rest_.find_first_not_of(kBlanks));
    line_ += std::ranges::count(blanks, '\n');
    rest_.remove_prefix(blanks.size());
  }

  bool next_is(char mark) {
    skip_blanks();
    return rest_.starts_with(mark);
  }

  bool take(char mark) {
    if (!next_is(mark)) return false;
    rest_.remove_prefix(1);
    return true;
  }

  void expect(char mark) {
    if (take(mark)) return;
    refuse("line {}: found {} where the list needs a \"{}\"", line_,
           rest_.empty() ? "the end" : quote(rest_), mark);
  }

  /// Up to and with the closing bracket.
  template <class ReadItem>
  void read_items(const ReadItem& read_item) {
    while (!next_is(']') && !rest_.empty()) {
      read_item();
      take(',');
    }
    expect(']');
  }

  int64_t read_ids() {
    const int64_t before = std::ssize(ids_);
    read_items([&] {
      const auto word = rest_.substr(0, rest_.find_first_of(" \t\r\n\v\f,]"));
      if (word.empty()) refuse("line {}: an id is missing before a comma", line_);
      ids_.push_back(parse_id(word, line_));
      rest_.remove_prefix(word.size());
    });
    return std::ssize(ids_) - before;
  }

  void read_sequence(Shape& shape) {
    expect('[');
    const int64_t length = read_ids();
    if (shape[0] > 0 && length != shape[1]) {
      refuse("sequence {} is not a list of {} ids, as the first one is", shape[0], shape[1]);
    }
    shape = {shape[0] + 1, length};
  }

  std::string_view rest_;
  int64_t line_ = 1;
  std::vector<int64_t> ids_;
};

std::string_view as_text(std::string_view contents) {
  if (contents.find('\0') != std::string_view::npos) {
    refuse("this is neither a .npy file nor UTF-8 text; if it is UTF-16, save it as UTF-8");
  }
  if (contents.starts_with(kByteOrderMark)) contents.remove_prefix(kByteOrderMark.size());
  return contents;
}

Array parse_text(std::string_view text) {
  return is_bracketed(text) ? BracketReader(text).read() : parse_words(text);
}

}  // namespace

bool is_bracketed(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(kBlanks), text.size()));
  return text.starts_with('[') || !call_before(text).empty();
}

void expect_ids_start(std::string_view start) {
  if (is_npy(start)) {
    to_int64({npy_dtype(start), {0}});
  } else if (const auto text = as_text(start); !is_bracketed(text)) {
    // Whole lines only: the cut may have split a word.
    parse_words(text.substr(0, text.rfind('\n') + 1));
  }
}

Array parse_ids(std::string contents) {
  Array ids =
      is_npy(contents) ? to_int64(parse_npy(std::move(contents))) : parse_text(as_text(contents));
  if (ids.shape.size() != 1 && ids.shape.size() != 2) {
    refuse("the ids' shape is {}, but (tokens) or (sequences, tokens) is needed",
           shape_text(ids.shape));
  }
  if (ids.size() == 0) refuse("there are no token ids");
  return ids;
}

}  // namespace engram::cli
