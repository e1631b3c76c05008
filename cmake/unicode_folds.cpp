// Writes what token_map.cpp needs of Unicode as C++ tables, so that the library can do without ICU
// and its 30 MB of data. Its argument is the file to write.
//
// The models were trained on a map made by the `tokenizers` library, whose normal forms and marks
// are those of Unicode 9. Younger characters are only lowercased, whatever ICU knows of them.
#include <fmt/os.h>
#include <fmt/ranges.h>
#include <unicode/errorcode.h>
#include <unicode/normalizer2.h>
#include <unicode/uchar.h>
#include <unicode/uniset.h>

#include <cstdio>
#include <cstdlib>
#include <stdexcept>
#include <vector>

namespace {

class Folder {
 public:
  Folder() {
    icu::ErrorCode status;
    known_.applyPattern(u"[:age=9.0:]", status).freeze();
    nfkd_ = icu::Normalizer2::getNFKDInstance(status);  // NFKC and then NFD
    if (status.isFailure() != 0) throw std::runtime_error(status.errorName());
  }

  /// The character decomposed, without marks, and in lower case. A text can be folded one character
  /// at a time, because all that its normal form would reorder is dropped.
  std::vector<UChar32> operator()(UChar32 character) const {
    if (known_.contains(character) == 0) return {u_tolower(character)};
    icu::UnicodeString parts;
    if (nfkd_->getDecomposition(character, parts) == 0) parts = character;
    std::vector<UChar32> folded;
    for (int32_t i = 0; i < parts.length(); i = parts.moveIndex32(i, 1)) {
      const UChar32 part = parts.char32At(i);
      if ((U_GET_GC_MASK(part) & U_GC_M_MASK) != 0) continue;
      if (u_getCombiningClass(part) != 0) {
        throw std::runtime_error(fmt::format("U+{:04X} combines, but is no mark", part));
      }
      folded.push_back(u_tolower(part));
    }
    return folded;
  }

 private:
  icu::UnicodeSet known_;
  const icu::Normalizer2* nfkd_ = nullptr;
};

void write_tables(const char* path) {
  const Folder fold;
  std::vector<UChar32> white_space;
  std::vector<UChar32> changed;
  std::vector<UChar32> folds;
  std::vector<size_t> starts{0};
  for (UChar32 character = 0; character <= UCHAR_MAX_VALUE; ++character) {
    if (u_isUWhiteSpace(character) != 0) white_space.push_back(character);
    const std::vector<UChar32> folded = fold(character);
    if (folded == std::vector{character}) continue;
    changed.push_back(character);
    folds.insert(folds.end(), folded.begin(), folded.end());
    starts.push_back(folds.size());
  }
  auto out = fmt::output_file(path);
  out.print("constexpr char32_t kWhiteSpace[] = {{{}, 0}};\n", fmt::join(white_space, ","));
  out.print("constexpr char32_t kChanged[] = {{{}}};\n", fmt::join(changed, ","));
  out.print("constexpr uint32_t kFoldStarts[] = {{{}}};\n", fmt::join(starts, ","));
  out.print("constexpr char32_t kFolds[] = {{{}}};\n", fmt::join(folds, ","));
  out.close();
}

}  // namespace

int main(int count, char** arguments) {
  try {
    if (count != 2) throw std::runtime_error("give the file to write");
    write_tables(arguments[1]);
  } catch (const std::exception& error) {
    std::fputs(error.what(), stderr);
    return EXIT_FAILURE;
  }
}
