#include "checkpoint/token_map.hpp"

#include <unicode/normalizer2.h>
#include <unicode/uchar.h>
#include <unicode/uniset.h>

#include <algorithm>
#include <unordered_map>

#include "base/error.hpp"
#include "checkpoint/containers/container.hpp"
#include "checkpoint/limits.hpp"

namespace engram {
namespace {

using Text = icu::UnicodeString;

void expect_success(UErrorCode status) {
  if (U_FAILURE(status) != 0) fail(ENGRAM_ERROR_INTERNAL, "ICU failed: {}", u_errorName(status));
}

/// The models were trained on a map made by the `tokenizers` library, whose normal forms and marks
/// are those of Unicode 9. Younger characters must pass unchanged, whatever ICU knows of them.
class Normalizer {
 public:
  Normalizer() {
    UErrorCode status = U_ZERO_ERROR;
    known_.applyPattern(u"[:age=9.0:]", status).freeze();
    nfkd_ = icu::Normalizer2::getNFKDInstance(status);  // NFKC and then NFD
    expect_success(status);
  }

  /// Empty for a token of nothing but marks, or of white space that is more than blanks.
  Text operator()(const Text& token) const {
    UErrorCode status = U_ZERO_ERROR;
    Text decomposed;
    icu::FilteredNormalizer2(*nfkd_, known_).normalize(token, decomposed, status);
    expect_success(status);
    Text out;
    for (int32_t i = 0; i < decomposed.length(); i = decomposed.moveIndex32(i, 1)) {
      const UChar32 c = decomposed.char32At(i);
      if ((U_GET_GC_MASK(c) & U_GC_M_MASK) != 0 && known_.contains(c) != 0) continue;
      if (c != ' ' && c != '\t' && c != '\r' && c != '\n') {
        out.append(u_tolower(c));
      } else if (out.endsWith(u" ", 1) == 0) {
        out.append(u' ');
      }
    }
    // The published code protects a lone space as U+E000, so that character becomes a space too.
    return out == u" " ? out : strip(out).findAndReplace(u"\uE000", u" ");
  }

 private:
  static Text strip(const Text& text) {
    int32_t begin = 0;
    int32_t end = text.length();
    while (begin < end && u_isUWhiteSpace(text[begin]) != 0) ++begin;
    while (begin < end && u_isUWhiteSpace(text[end - 1]) != 0) --end;
    return {text, begin, end - begin};
  }

  icu::UnicodeSet known_;
  const icu::Normalizer2* nfkd_ = nullptr;
};

/// A byte-level vocabulary writes printable bytes as themselves, and the other 68 as U+0100 on.
/// -1 for a character that is neither.
int byte_of(char16_t c) {
  if ((c > 32 && c < 127) || (c > 160 && c < 256 && c != 173)) return c;
  const int n = c - 256;
  if (n < 0 || n > 67) return -1;
  if (n == 67) return 173;
  return n <= 32 ? n : n - 33 + 127;
}

/// Bytes that are not UTF-8 become U+FFFD.
Text decode(const std::string& token) {
  Text spelled = Text::fromUTF8(token);
  std::string bytes;
  for (int32_t i = 0; i < spelled.length(); ++i) {
    const int byte = byte_of(spelled[i]);
    if (byte < 0) return spelled;  // an added token, which is plain text
    bytes += static_cast<char>(byte);
  }
  return Text::fromUTF8(bytes);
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
  const Normalizer normalize;
  std::unordered_map<std::string, int32_t> ids;
  std::vector<int32_t> map;
  for (const std::string& token : tokens) {
    const Text text = decode(token);
    std::string key;
    if (text.indexOf(u'\uFFFD') >= 0) {
      key = token;  // part of a character
    } else {
      const Text normal = normalize(text);
      (normal.isEmpty() != 0 ? text : normal).toUTF8String(key);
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
