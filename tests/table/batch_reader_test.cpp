// Batches of reads from more files than there are descriptors, while the files change.
#include "table/batch_reader.hpp"

#include <sys/resource.h>

#include <filesystem>
#include <fstream>
#include <set>
#include <thread>

#include "fixtures.hpp"

namespace engram {
namespace {

namespace fs = std::filesystem;

constexpr int kFiles = 100;
constexpr int kFileBytes = 500;
constexpr int kSpareDescriptors = 40;

int open_descriptors() {
  return static_cast<int>(std::distance(fs::directory_iterator("/proc/self/fd"), {})) - 1;
}

class ManyFiles : public testing::Test {
 protected:
  ManyFiles() {
    getrlimit(RLIMIT_NOFILE, &limit_);
    const rlimit low{static_cast<rlim_t>(at_start + kSpareDescriptors), limit_.rlim_max};
    setrlimit(RLIMIT_NOFILE, &low);
    fs::create_directory(folder);
    for (int i = 0; i < kFiles; ++i) files.push_back(std::make_unique<File>(write(i, path(i))));
  }

  ~ManyFiles() override {
    setrlimit(RLIMIT_NOFILE, &limit_);
    fs::remove_all(folder);
  }

  fs::path path(int file) const { return folder / std::to_string(file); }

  /// All files get one modification time, as those of a container image do.
  fs::path write(int contents, const fs::path& to) const {
    std::string bytes;
    for (int at = 0; at < kFileBytes; ++at) bytes += static_cast<char>(byte_of(contents, 0, at));
    std::ofstream(to, std::ios::binary) << bytes;
    fs::last_write_time(to, written_);
    return to;
  }

  /// Reads every file many times. Gives the files whose reads failed; the rest must be right.
  std::set<int> failures(BatchReader& reader, const char* message = "", unsigned seed = 0) const {
    std::mt19937 random(seed);
    std::vector<uint8_t> bytes(size_t{20} * kFiles);
    std::vector<FileRead> reads;
    for (size_t i = 0; i < bytes.size(); ++i) {
      const File* file = files[i % kFiles].get();
      reads.push_back({file, static_cast<int64_t>(random() % kFileBytes), 1, &bytes[i]});
    }
    const std::exception_ptr error = reader.read(reads);
    std::set<int> failed;
    for (int i = 0; i < std::ssize(reads); ++i) {
      if (reads[i].failed) failed.insert(i % kFiles);
    }
    for (int i = 0; i < std::ssize(reads); ++i) {
      EXPECT_EQ(reads[i].failed, failed.contains(i % kFiles));
      EXPECT_TRUE(reads[i].failed || bytes[i] == byte_of(i % kFiles, 0, reads[i].offset));
    }
    EXPECT_EQ(error != nullptr, !failed.empty());
    if (error) {
      EXPECT_CONTAINS(error_of(ENGRAM_ERROR_CHECKPOINT, [&] { std::rethrow_exception(error); }),
                      message);
    }
    return failed;
  }

  const int at_start = open_descriptors();
  const fs::path folder = testing::TempDir() + fmt::format("files-{}", getpid());
  std::vector<std::unique_ptr<File>> files;  // the first keep their descriptors, the last do not

 private:
  rlimit limit_{};
  const fs::file_time_type written_ = fs::file_time_type::clock::now() - std::chrono::hours(1);
};

TEST_F(ManyFiles, ServeThreadsAndLeaveMostDescriptorsToTheProgram) {
  std::vector<BatchReader> readers(30);
  std::vector<std::jthread> threads;
  for (unsigned t : {0, 1, 28, 29}) {  // with a ring, and without
    threads.emplace_back([&, t] { EXPECT_EQ(failures(readers[t], "", t), std::set<int>{}); });
  }
  threads.clear();
  EXPECT_LT(open_descriptors() - at_start, kSpareDescriptors / 2);
  readers.clear();
  files.clear();
  EXPECT_EQ(open_descriptors(), at_start);
}

TEST_F(ManyFiles, AChangeFailsAllReadsOfItsFileAndNoOthers) {
  BatchReader reader;
  for (const int file : {0, kFiles - 1}) {
    std::fstream(path(file), std::ios::in | std::ios::out) << '!';
    EXPECT_EQ(failures(reader, "another modification time"), std::set{file});
    const auto written = fs::last_write_time(write(file, path(file)));
    for (const int size : {kFileBytes / 2, kFileBytes + 1}) {
      fs::resize_file(path(file), size);
      fs::last_write_time(path(file), written);
      EXPECT_EQ(failures(reader, "it had 500 bytes"), std::set{file});
    }
    write(file, path(file));
  }
}

TEST_F(ManyFiles, OnlyAFileThatIsOpenedAgainNeedsItsName) {
  BatchReader reader;
  for (const int file : {0, kFiles - 1}) {
    fs::permissions(path(file), fs::perms::owner_read);
    fs::create_hard_link(path(file), path(kFiles + file));
  }
  EXPECT_EQ(failures(reader), std::set<int>{});
  for (const int file : {0, kFiles - 1}) fs::rename(write(5, folder / "new"), path(file));
  EXPECT_EQ(failures(reader, "replaced by another"), std::set{kFiles - 1});
  for (const int file : {0, kFiles - 1}) fs::remove(path(file));
  EXPECT_EQ(failures(reader, "could not be opened again"), std::set{kFiles - 1});
}

TEST_F(ManyFiles, AFileKeepsADescriptorOnceOthersHaveGivenTheirsBack) {
  ASSERT_LT(files.back()->kept_descriptor(), 0);
  files.erase(files.begin(), files.end() - 1);
  files.back()->expect_random_reads();
  fs::remove_all(folder);
  EXPECT_EQ(static_cast<uint8_t>(files.back()->read_text(9, 1)[0]), byte_of(kFiles - 1, 0, 9));
}

}  // namespace
}  // namespace engram
