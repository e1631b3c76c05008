#include "base/output_file.hpp"

#include <fcntl.h>
#include <gtest/gtest.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include <filesystem>
#include <fstream>
#include <functional>
#include <map>
#include <thread>

#include "base/error.hpp"

namespace engram {
namespace {

namespace fs = std::filesystem;
using Files = std::map<std::string, std::string>;

/// Makes every file system answer this thread as NFS does.
bool refuse_unnamed_files() {
  sock_filter steps[] = {
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_openat, 0, 3),
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, args[2])),
      BPF_JUMP(BPF_JMP | BPF_JSET | BPF_K, O_TMPFILE & ~O_DIRECTORY, 0, 1),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EOPNOTSUPP),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  };
  const sock_fprog program{std::size(steps), steps};
  return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
         prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0;
}

class OutputFileTest : public testing::Test {
 protected:
  void SetUp() override { ASSERT_NE(mkdtemp(folder_.data()), nullptr); }
  void TearDown() override { fs::remove_all(folder_); }

  std::string path(const std::string& name) const { return folder_ + '/' + name; }

  Files files() const {
    Files found;
    for (const auto& entry : fs::directory_iterator(folder_)) {
      std::ifstream(entry.path()) >> found[entry.path().filename()];
    }
    return found;
  }

  static void without_unnamed_files(const std::function<void()>& body) {
    std::thread([&] {
      if (!refuse_unnamed_files()) GTEST_SKIP() << "this kernel has no seccomp";
      body();
    }).join();
  }

  void expect_all_or_nothing() const {
    std::ofstream(path("old")) << "before";
    {
      OutputFile old(path("old"), true);
      OutputFile taken(path("taken"), false);
      old.write(0, "after", 5);
      std::ofstream(path("taken")) << "meanwhile";
      EXPECT_THROW(OutputFile::commit_together({&old, &taken}), Error);
    }
    EXPECT_EQ(files(), (Files{{"old", "before"}, {"taken", "meanwhile"}}));

    fs::permissions(path("old"), fs::perms::owner_all);
    OutputFile old(path("old"), true);
    OutputFile fresh(path("fresh"), false);
    old.write(0, "after", 5);
    fresh.write(0, "new", 3);
    OutputFile::commit_together({&old, &fresh});
    EXPECT_EQ(files(), (Files{{"old", "after"}, {"taken", "meanwhile"}, {"fresh", "new"}}));
    EXPECT_EQ(fs::status(path("old")).permissions(), fs::perms::owner_all);
  }

 private:
  std::string folder_ = testing::TempDir() + "output-XXXXXX";
};

TEST_F(OutputFileTest, NamesAllFilesOrNone) { expect_all_or_nothing(); }

TEST_F(OutputFileTest, NamesAllHiddenFilesOrNone) {
  without_unnamed_files([&] { expect_all_or_nothing(); });
}

TEST_F(OutputFileTest, RemovesWhatAKilledWriterLeftButNotALiveOnesFile) {
  without_unnamed_files([&] {
    std::ofstream(path(".out.partial-notes")) << "mine";
    OutputFile live(path("out"), true);
    live.write(0, "live", 4);
    ASSERT_EQ(files().size(), 2);
    // A dead writer's file is a live one's without its lock.
    std::string abandoned;
    {
      const OutputFile writer(path("out"), true);
      writer.write(0, "dead", 4);
      for (const auto& [name, text] : files()) {
        if (text == "dead") abandoned = name;
      }
    }
    std::ofstream(path(abandoned)) << "dead";
    ASSERT_EQ(files().size(), 3);

    OutputFile(path("out"), true).commit();
    live.commit();
    EXPECT_EQ(files(), (Files{{"out", "live"}, {".out.partial-notes", "mine"}}));
  });
}

}  // namespace
}  // namespace engram
