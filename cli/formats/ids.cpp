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

int64_t parse_id(std::string_view word, int64_t line) {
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

void append_ids(const json& list, std::vector<int64_t>& ids) {
  for (const json& item : list) {
    if (!item.is_number() || !is_whole(item.get<double>())) {
      refuse("item {} is {}, but a token id is an integer", ids.size(),
             item.is_structured() ? fmt::format("an {}", item.type_name())
                                  : item.dump(-1, ' ', true).substr(0, 32));
    }
    ids.push_back(item.get<int64_t>());
  }
}

Array parse_json(std::string_view text) {
  json list;
  try {
    list = json::parse(text);
  } catch (const json::exception& error) {
    refuse("this is not a JSON list: {:.200}", error.what());
  }
  std::vector<int64_t> ids;
  if (list.empty() || !list[0].is_array()) {
    append_ids(list, ids);
    return Array::of(ids, {std::ssize(ids)});
  }
  for (size_t row = 0; row < list.size(); ++row) {
    if (!list[row].is_array() || list[row].size() != list[0].size()) {
      refuse("sequence {} is not a list of {} ids, as the first one is", row, list[0].size());
    }
    append_ids(list[row], ids);
  }
  return Array::of(ids, {std::ssize(list), std::ssize(list[0])});
}

Array parse_text(std::string_view text) {
  if (text.find('\0') != std::string_view::npos) {
    refuse("this is neither a .npy file nor UTF-8 text; if it is UTF-16, save it as UTF-8");
  }
  if (text.starts_with(kByteOrderMark)) text.remove_prefix(kByteOrderMark.size());
  const size_t first = text.find_first_not_of(kSeparators);
  return first < text.size() && text[first] == '[' ? parse_json(text) : parse_words(text);
}

}  // namespace

Array parse_ids(std::string contents) {
  Array ids = is_npy(contents) ? to_int64(parse_npy(std::move(contents))) : parse_text(contents);
  if (ids.shape.size() != 1 && ids.shape.size() != 2) {
    refuse("the ids' shape is {}, but (tokens) or (sequences, tokens) is needed",
           shape_text(ids.shape));
  }
  if (ids.size() == 0) refuse("there are no token ids");
  return ids;
}

}  // namespace engram::cli
