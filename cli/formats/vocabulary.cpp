#include "formats/vocabulary.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "formats/refuse.hpp"

namespace engram::cli {
namespace {

using nlohmann::json;

/// Keyed by a piece of a token's spelling, of up to kLongestPiece bytes: what it stands for.
using Spelling = std::unordered_map<std::string, char>;
constexpr size_t kLongestPiece = 3;

/// Byte-level BPE spells a printable Latin-1 byte as itself, and the others from U+0100 upwards.
Spelling byte_level_spelling() {
  Spelling spelling;
  int unprintable = 0;
  for (int byte = 0; byte < 256; ++byte) {
    const bool printable = (byte > 0x20 && byte < 0x7f) || (byte > 0xa0 && byte != 0xad);
    const int code = printable ? byte : 0x100 + unprintable++;
    if (code < 0x80) continue;
    spelling[{static_cast<char>(0xc0 | code >> 6), static_cast<char>(0x80 | (code & 0x3f))}] =
        static_cast<char>(byte);
  }
  return spelling;
}

bool is_byte_level(const json& decoder) {
  const auto named = [](const json& step) {
    return step.is_object() && step.value("type", "") == "ByteLevel";
  };
  return named(decoder) ||
         (decoder.contains("decoders") &&
          std::any_of(decoder["decoders"].begin(), decoder["decoders"].end(), named));
}

std::string decode(std::string_view token, const Spelling& spelling) {
  std::string text;
  while (!token.empty()) {
    size_t length = std::min(token.size(), kLongestPiece);
    while (length > 1 && !spelling.contains(std::string(token.substr(0, length)))) --length;
    text += length > 1 ? spelling.at(std::string(token.substr(0, length))) : token[0];
    token.remove_prefix(length);
  }
  return text;
}

std::string as_utf8(std::string text) {
  const json value = text;
  const auto dump = [&](json::error_handler_t on_bad) {
    return value.dump(-1, ' ', false, on_bad);
  };
  if (dump(json::error_handler_t::ignore) == dump(json::error_handler_t::replace)) return text;
  std::string escaped;
  for (const uint8_t byte : text) {
    escaped += byte < 0x80 ? std::string(1, byte) : fmt::format("\\x{:02X}", byte);
  }
  return escaped;
}

int64_t id_of(const json& id) {
  if (!id.is_number_integer()) refuse("this is not a tokenizer.json: a token's id is no integer");
  return id;
}

Vocabulary vocabulary_of(json tokenizer) {
  const Spelling spelling =
      is_byte_level(tokenizer["decoder"]) ? byte_level_spelling() : Spelling{{"\u2581", ' '}};
  Vocabulary vocabulary;
  const auto add = [&](int64_t id, const std::string& token) {
    vocabulary[id] = as_utf8(decode(token, spelling));
  };
  const json& tokens = tokenizer.at("model").at("vocab");
  if (tokens.is_array()) {  // Unigram: [token, score] in the order of ids
    for (size_t id = 0; id < tokens.size(); ++id) add(id, tokens[id].at(0));
  } else {
    for (const auto& item : tokens.items()) add(id_of(item.value()), item.key());
  }
  for (const json& token : tokenizer["added_tokens"]) {
    vocabulary[id_of(token.at("id"))] = token.at("content");
  }
  return vocabulary;
}

}  // namespace

void expect_vocabulary_start(std::string_view start) {
  const size_t first = start.find_first_not_of(" \t\r\n\xEF\xBB\xBF");  // or a byte order mark
  if (first != start.npos && start[first] != '{') {
    refuse("this is not a tokenizer.json: it does not start with a brace");
  }
}

Vocabulary parse_vocabulary(std::string_view contents) {
  try {
    return vocabulary_of(json::parse(contents));
  } catch (const json::exception& error) {
    refuse("this is not a tokenizer.json: {:.200}", error.what());
  }
}

}  // namespace engram::cli
