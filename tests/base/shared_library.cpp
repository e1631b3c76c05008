#include "base/shared_library.hpp"

#include <gtest/gtest.h>

#include "base/error.hpp"

namespace engram {
namespace {

constexpr const char* kMath = "libm.so.6";

/// The cube root of 27 by the library that is found, or else the error.
std::string outcome(const LibrarySearch& search, const char* function = "cbrtf") {
  try {
    const SharedLibrary library(search, "no math", "install it");
    return fmt::format("{:.1f}", library.function<float (*)(float)>(function)(27));
  } catch (const Error& error) {
    EXPECT_EQ(error.status(), ENGRAM_ERROR_DEVICE);
    return error.what();
  }
}

std::string not_found(const std::string& path) {
  return path + ": cannot open shared object file: No such file or directory; ";
}

TEST(SharedLibrary, TheFirstPlaceThatHasItIsUsed) {
  EXPECT_EQ(outcome({.chosen = kMath, .paths = {"libc.so.6"}}), "3.0");
  EXPECT_EQ(outcome({.loaded_symbol = "cbrtf", .paths = {"libc.so.6"}}), "3.0");
  EXPECT_EQ(outcome({.loaded_sonames = {"libabsent.so", kMath}, .paths = {"libc.so.6"}}), "3.0");
  EXPECT_EQ(outcome({.loaded_symbol = "absent",
                     .loaded_sonames = {"libabsent.so"},
                     .in_wheels = {"absent/lib.so"},
                     .paths = {"libabsent.so", kMath, "libc.so.6"}}),
            "3.0");
}

TEST(SharedLibrary, NothingStandsInForAChosenFile) {
  EXPECT_EQ(outcome({.chosen = "/absent.so", .loaded_sonames = {kMath}, .paths = {kMath}}),
            "no math: " + not_found("/absent.so") + "install it");
}

TEST(SharedLibrary, ASonameLoadsNothing) {
  EXPECT_EQ(outcome({.loaded_sonames = {"libBrokenLocale.so.1"}}), "no math: install it");
}

TEST(SharedLibrary, AFailureNamesEveryPlace) {
  const std::string message = outcome({.in_wheels = {"wheel/lib.so"}, .paths = {"libabsent.so"}});
  EXPECT_TRUE(
      message.ends_with(not_found("../wheel/lib.so") + not_found("libabsent.so") + "install it"))
      << message;
}

TEST(SharedLibrary, AMissingFunctionIsNamed) {
  EXPECT_EQ(outcome({.paths = {kMath}}, "absent"),
            "no math: the library that was found has no absent; install it");
}

}  // namespace
}  // namespace engram
