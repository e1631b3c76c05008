#include "checkpoint/write/journal.hpp"

#include "base/error.hpp"
#include "checkpoint/hash_constants.hpp"

namespace engram {

Journal::Journal(OutputFile& file, const SafetensorsWriter& writer, uint64_t source_fingerprint)
    : file_(file),
      writer_(writer),
      record_at_(round_up(writer.file_bytes(), 512)),
      record_{source_fingerprint} {
  for (const char c : writer.header()) record_.fingerprint = SplitMix64{record_.fingerprint + c}();
  if (file.size() == 0) {
    file.write(record_at_, &record_, sizeof record_);
    return;
  }
  // A process may be killed within finish(). Without the record, nothing tells whose rows these
  // are.
  if (is_whole()) {
    bad_value("{}: this is a finished conversion that lacks only its name; rename or delete it",
              file.unfinished_path());
  }
  Record found{};
  if (!file.read(record_at_, &found, sizeof found) || found.fingerprint != record_.fingerprint) {
    bad_value(
        "{}: this is left from a conversion of other values or to another type; go on with that "
        "one, or delete the file",
        file.unfinished_path());
  }
  record_ = found;
}

void Journal::note(int64_t rows, const Losses& losses) {
  file_.sync();
  record_ = {record_.fingerprint, rows, losses};
  file_.write(record_at_, &record_, sizeof record_);
  file_.keep_unfinished();
}

void Journal::finish() {
  try {
    writer_.seal();
    file_.truncate(writer_.file_bytes());
    file_.commit();
  } catch (const Error&) {
    constexpr int64_t kNoLength = 0;
    file_.write(record_at_, &record_, sizeof record_);
    file_.write(0, &kNoLength, sizeof kNoLength);
    throw;
  }
}

bool Journal::is_whole() const {
  int64_t length = 0;
  return file_.size() == writer_.file_bytes() && file_.read(0, &length, sizeof length) &&
         length == std::ssize(writer_.header());
}

}  // namespace engram
