#include "checkpoint/token_map.hpp"

#include <unicode/utf8.h>  // macros only: the library is not linked with ICU

#include <algorithm>
#include <unordered_map>

#include "base/error.hpp"
#include "checkpoint/containers/container.hpp"
#include "checkpoint/limits.hpp"

namespace engram {
namespace {

using Text = std::u32string;

// From cmake/unicode_folds.cpp. kChanged is sorted, and its entry i folds to kFolds from
// kFoldStarts[i] to the next start. kWhiteSpace ends with a zero.
#include "unicode_folds.inc"

/// Bytes that are not UTF-8 become U+FFFD.
Text from_utf8(const std::string& bytes) {
  Text text;
  const auto size = static_cast<int32_t>(bytes.size());
  for (int32_t i = 0; i < size;) {
    UChar32 c = 0;
    U8_NEXT_OR_FFFD(bytes.data(), i, size, c);  // NOLINT(bugprone-inc-dec-in-conditions)
    text += static_cast<char32_t>(c);
  }
  return text;
}

/// The character decomposed, without marks, and in lower case.
Text fold(char32_t c) {
  const auto* found = std::ranges::lower_bound(kChanged, c);
  if (found == std::end(kChanged) || *found != c) return {c};
  const auto index = found - kChanged;
  return {kFolds + kFoldStarts[index], kFolds + kFoldStarts[index + 1]};
}

/// Empty for a token of nothing but marks, or of white space that is more than blanks.
Text normalize(const Text& token) {
  Text out;
  for (const char32_t original : token) {
    for (const char32_t c : fold(original)) {
      if (c != ' ' && c != '\t' && c != '\r' && c != '\n') {
        out += c;
      } else if (!out.ends_with(U' ')) {
        out += U' ';
      }
    }
  }
  if (out == U" ") return out;
  out.erase(out.find_last_not_of(kWhiteSpace) + 1);
  out.erase(0, out.find_first_not_of(kWhiteSpace));
  // The published code protects a lone space as U+E000, so that character becomes a space too.
  std::ranges::replace(out, U'\uE000', U' ');
  return out;
}

/// A byte-level vocabulary writes printable bytes as themselves, and the other 68 as U+0100 on.
/// -1 for a character that is neither.
int byte_of(int c) {
  if ((c > 32 && c < 127) || (c > 160 && c < 256 && c != 173)) return c;
  const int n = c - 256;
  if (n < 0 || n > 67) return -1;
  if (n == 67) return 173;
  return n <= 32 ? n : n - 33 + 127;
}

Text decode(const Text& spelled) {
  std::string bytes;
  for (const char32_t c : spelled) {
    const int byte = byte_of(static_cast<int>(c));
    if (byte < 0) return spelled;  // an added token, which is plain text
    bytes += static_cast<char>(byte);
  }
  return from_utf8(bytes);
}

std::vector<std::string> tokens_of(const Json& tokenizer) {
  Json decoder = tokenizer["decoder"];
  if (decoder["decoders"].size() == 1) decoder = decoder["decoders"].items()[0];
  if (decoder["type"].text() != "ByteLevel") {
    bad_checkpoint("{} is {:.40}, but must be ByteLevel; for other tokenizers, pass a token map",
                   decoder["type"].where(), decoder["type"].text());
  }
  const Json vocabulary = tokenizer["model"]["vocab"];
  const Json added = tokenizer["added_tokens"];
  const auto count = static_cast<int64_t>(vocabulary.size() + added.size());
  std::vector<std::string> tokens;
  const auto place = [&](const std::string& token, const Json& id) {
    if (std::ssize(token) > limits::kTokenBytes) {
      bad_checkpoint("{}: the token has {} bytes, more than the limit of {}", id.where(),
                     token.size(), limits::kTokenBytes);
    }
    const int64_t index = id.integer(0, count - 1);
    tokens.resize(std::max(index + 1, std::ssize(tokens)));
    tokens[index] = token;
  };
  vocabulary.for_each(place);
  if (added) {
    for (const Json& token : added.items()) place(token["content"].text(), token["id"]);
  }
  return tokens;
}

std::vector<int32_t> compress(const std::vector<std::string>& tokens) {
  std::unordered_map<Text, int32_t> ids;
  std::vector<int32_t> map;
  for (const std::string& token : tokens) {
    Text key = from_utf8(token);  // as it is spelled, if it is part of a character
    if (const Text text = decode(key); text.find(U'\uFFFD') == Text::npos) {
      key = normalize(text);
      if (key.empty()) key = text;
    }
    map.push_back(ids.try_emplace(std::move(key), static_cast<int32_t>(ids.size())).first->second);
  }
  return map;
}

std::vector<int32_t> read_map(const std::string& path) {
  const Json json = Json::parse(*open_part(path));
  if (path.ends_with(kTokenizerFile)) return compress(tokens_of(json));
  const std::vector<int64_t> ids = json.integers(0, INT32_MAX);
  return {ids.begin(), ids.end()};
}

}  // namespace

const char* token_map_file(const Folder& folder) {
  return !folder.has(kTokenizerFile) && folder.has(kTokenMapFile) ? kTokenMapFile : kTokenizerFile;
}

void add_token_map(HashDescription& hash, int64_t compressed_size,
                   const std::vector<int32_t>& given, const std::string& folder) {
  const std::string path = folder + token_map_file(Folder(folder));
  std::vector<int32_t> map = given.empty() ? read_map(path) : given;
  const std::string source = given.empty() ? path : "token_map";
  const engram_status status = given.empty() ? ENGRAM_ERROR_CHECKPOINT : ENGRAM_ERROR_VALUE;
  // A model's vocabulary may be padded beyond its tokenizer's.
  if (std::ssize(map) <= hash.fill || std::ssize(map) > hash.vocab_size) {
    fail(status,
         "{}: there are {} tokens, but the config has a vocabulary of {} and the pad token {}",
         source, map.size(), hash.vocab_size, hash.fill);
  }
  const auto [low, high] = std::minmax_element(map.begin(), map.end());
  if (*low != 0 || *high != compressed_size - 1) {
    fail(
        status,
        "{}: the compressed ids run from {} to {}, but engram_compressed_vocab_size is {}; is this "
        "the model's own tokenizer?",
        source, *low, *high, compressed_size);
  }
  hash.vocab_size = std::ssize(map);
  hash.fill = map[hash.fill];
  hash.token_map = std::move(map);
}

}  // namespace engram
