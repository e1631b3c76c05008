// JSON with limits, and with messages that say where a value stands. The library behind it is slow
// to compile, so only json.cpp includes it.
#pragma once

#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "base/file.hpp"
#include "base/function_ref.hpp"

namespace engram {

/// A value in a document. The default one is absent, as is null. A getter throws
/// ENGRAM_ERROR_CHECKPOINT for a value that is absent or of another kind.
class Json {
 public:
  Json() = default;

  /// `source` names the document in messages.
  static Json parse(std::string_view text, std::string source);
  static Json parse(const File& file) { return parse(file, 0, file.size()); }
  static Json parse(const File& file, int64_t offset, int64_t bytes);

  explicit operator bool() const;
  bool is_list() const;
  bool is_text() const;

  /// Absent if this is absent, or lacks the key.
  Json operator[](std::string_view key) const;
  Json or_else(const Json& other) const { return *this ? *this : other; }

  bool flag() const;
  int64_t integer() const;
  int64_t integer(int64_t low, int64_t high) const;
  int64_t integer_or(int64_t fallback, int64_t low, int64_t high) const {
    return *this ? integer(low, high) : fallback;
  }
  double number() const;
  const std::string& text() const;
  std::string text_or(const std::string& fallback) const { return *this ? text() : fallback; }
  std::vector<int64_t> integers(int64_t low, int64_t high) const;
  std::vector<Json> items() const;
  size_t size() const;
  void for_each(FunctionRef<void(const std::string&, const Json&)> visit) const;

  /// "config.json: text_config.hidden_size"
  std::string where() const;

 private:
  friend class JsonObject;
  struct Document;

  Json child(const nlohmann::json* value, std::string_view step) const;
  [[noreturn]] void refuse(std::string_view expected) const;

  std::shared_ptr<const Document> document_;
  const nlohmann::json* value_ = nullptr;
  std::string path_;
};

/// An object under construction.
class JsonObject {
 public:
  JsonObject();
  ~JsonObject();
  JsonObject(JsonObject&& other) noexcept;
  JsonObject& operator=(JsonObject&& other) noexcept;

  /// For bool, int32_t, int64_t, double, std::string, and vectors of int64_t and std::string.
  template <class T>
  JsonObject& set(const std::string& key, const T& value);
  JsonObject& set(const std::string& key, const char* text) { return set(key, std::string(text)); }
  JsonObject& set(const std::string& key, const JsonObject& object);

  /// Adds to the list under `key`.
  JsonObject& append(const std::string& key, const JsonObject& object);
  JsonObject& append(const std::string& key, const std::vector<int64_t>& list);

  /// On one line if `indent` is negative. Bytes that are not UTF-8 become U+FFFD.
  std::string dump(int indent = -1) const;
  Json finish(std::string source) &&;

 private:
  std::unique_ptr<nlohmann::json> value_;
};

}  // namespace engram
