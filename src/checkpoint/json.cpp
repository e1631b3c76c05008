#include "checkpoint/json.hpp"

#include <cmath>
#include <nlohmann/json.hpp>

#include "base/error.hpp"
#include "checkpoint/limits.hpp"

namespace engram {

struct Json::Document {
  nlohmann::json root;
  std::string source;
};

namespace {

/// What Python's json module writes for a float that is not finite, if `text` begins with that.
std::string_view non_finite_word(std::string_view text) {
  for (const std::string_view word : {"NaN", "Infinity", "-Infinity"}) {
    if (text.starts_with(word)) return word;
  }
  return {};
}

void expect_within_limit(int64_t bytes, const std::string& source) {
  if (bytes <= limits::kHeaderBytes) return;
  bad_checkpoint("{}: {} bytes of JSON are more than the limit of {}", source, bytes,
                 limits::kHeaderBytes);
}

/// Refuses what is past the limits before the parser spends memory on it. Python's words become
/// strings, so that they are an error only where a number is read.
std::string strict_text(std::string_view text, const std::string& source) {
  expect_within_limit(std::ssize(text), source);
  int64_t depth = 0;
  int64_t values = 0;
  std::string strict;
  size_t copied = 0;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (c == '"') {
      for (++i; i < text.size() && text[i] != '"'; ++i) {
        if (text[i] == '\\') ++i;
      }
    } else if (c == ']' || c == '}') {
      --depth;
    } else if (c == '[' || c == '{' || c == ',') {
      if (c != ',' && ++depth > limits::kNesting) {
        bad_checkpoint("{}: the JSON is nested deeper than the limit of {}", source,
                       limits::kNesting);
      }
      if (++values > limits::kValues) {
        bad_checkpoint("{}: the JSON has more values than the limit of {}", source,
                       limits::kValues);
      }
    } else if (const auto word = non_finite_word(text.substr(i)); !word.empty()) {
      strict.append(text.substr(copied, i - copied)).append("\"").append(word).append("\"");
      copied = i + word.size();
      i = copied - 1;
    }
  }
  strict.append(text.substr(copied));
  return strict;
}

std::string dump(const nlohmann::json& value, int indent, bool ascii) {
  return value.dump(indent, ' ', ascii, nlohmann::json::error_handler_t::replace);
}

}  // namespace

Json Json::parse(std::string_view text, std::string source) {
  const std::string strict = strict_text(text, source);
  Json json;
  try {
    json.document_ = std::make_shared<Document>(Document{nlohmann::json::parse(strict), source});
  } catch (const nlohmann::json::exception& error) {
    // The library's message goes on to quote the bytes, which may be many and need not be text.
    std::string_view cause = error.what();
    cause = cause.substr(0, cause.find("; last read"));
    bad_checkpoint("{}: this is not valid UTF-8 JSON: {:.200}", source,
                   cause.substr(cause.find(' ') + 1));
  }
  json.value_ = &json.document_->root;
  return json;
}

Json Json::parse(const File& file, int64_t offset, int64_t bytes) {
  expect_within_limit(bytes, file.path());
  return parse(file.read_text(offset, bytes), file.path());
}

Json::operator bool() const { return value_ != nullptr && !value_->is_null(); }
bool Json::is_list() const { return *this && value_->is_array(); }
bool Json::is_text() const { return *this && value_->is_string(); }
size_t Json::size() const { return *this ? value_->size() : 0; }

Json Json::child(const nlohmann::json* value, std::string_view step) const {
  Json json;
  json.document_ = document_;
  json.value_ = value;
  json.path_.reserve(path_.size() + 1 + step.size());
  json.path_.append(path_).append(path_.empty() ? "" : ".").append(step);
  return json;
}

Json Json::operator[](std::string_view key) const {
  if (!*this) return child(nullptr, key);
  if (!value_->is_object()) refuse("an object");
  const auto found = value_->find(key);
  return child(found == value_->end() ? nullptr : &*found, key);
}

std::string Json::where() const {
  const std::string source = document_ ? document_->source : "the configuration";
  return fmt::format("{}: {:.200}", source, path_.empty() ? "the top level" : path_);
}

void Json::refuse(std::string_view expected) const {
  if (!*this) bad_checkpoint("{} is missing, but must be {}", where(), expected);
  bad_checkpoint("{} is {:.60}, but must be {}", where(), dump(*value_, -1, true), expected);
}

bool Json::flag() const {
  if (!*this || !value_->is_boolean()) refuse("true or false");
  return value_->get<bool>();
}

int64_t Json::integer() const { return integer(INT64_MIN, INT64_MAX); }

int64_t Json::integer(int64_t low, int64_t high) const {
  if (*this && value_->is_number()) {
    // Tools that know only one kind of number write 2e7 for 20000000.
    const double real = value_->get<double>();
    const bool exact = value_->is_number_float()
                           ? real == std::floor(real) && std::abs(real) < 0x1p53
                           : !value_->is_number_unsigned() || value_->get<uint64_t>() <= INT64_MAX;
    if (exact) {
      const auto value = value_->get<int64_t>();
      if (value >= low && value <= high) return value;
    }
  }
  refuse(low == INT64_MIN ? "a 64-bit integer"
                          : fmt::format("an integer from {} to {}", low, high));
}

double Json::number() const {
  if (!*this || !value_->is_number()) refuse("a number");
  return value_->get<double>();
}

const std::string& Json::text() const {
  if (!is_text()) refuse("a string");
  return value_->get_ref<const std::string&>();
}

std::vector<Json> Json::items() const {
  if (!is_list()) refuse("a list");
  std::vector<Json> all;
  for (const auto& item : *value_) all.push_back(child(&item, std::to_string(all.size())));
  return all;
}

std::vector<int64_t> Json::integers(int64_t low, int64_t high) const {
  if (!is_list()) refuse("a list of integers");
  std::vector<int64_t> all;
  for (const auto& item : *value_) {
    all.push_back(child(&item, std::to_string(all.size())).integer(low, high));
  }
  return all;
}

void Json::for_each(FunctionRef<void(const std::string&, const Json&)> visit) const {
  if (!*this || !value_->is_object()) refuse("an object");
  for (const auto& [key, value] : value_->get_ref<const nlohmann::json::object_t&>()) {
    visit(key, child(&value, key));
  }
}

JsonObject::JsonObject() : value_(std::make_unique<nlohmann::json>(nlohmann::json::object())) {}
JsonObject::~JsonObject() = default;
JsonObject::JsonObject(JsonObject&& other) noexcept = default;
JsonObject& JsonObject::operator=(JsonObject&& other) noexcept = default;

template <class T>
JsonObject& JsonObject::set(const std::string& key, const T& value) {
  (*value_)[key] = value;
  return *this;
}

template JsonObject& JsonObject::set(const std::string&, const bool&);
template JsonObject& JsonObject::set(const std::string&, const int32_t&);
template JsonObject& JsonObject::set(const std::string&, const int64_t&);
template JsonObject& JsonObject::set(const std::string&, const double&);
template JsonObject& JsonObject::set(const std::string&, const std::string&);
template JsonObject& JsonObject::set(const std::string&, const std::vector<int64_t>&);
template JsonObject& JsonObject::set(const std::string&, const std::vector<std::string>&);

JsonObject& JsonObject::set(const std::string& key, const JsonObject& object) {
  return set(key, *object.value_);
}

JsonObject& JsonObject::append(const std::string& key, const JsonObject& object) {
  (*value_)[key].push_back(*object.value_);
  return *this;
}

JsonObject& JsonObject::append(const std::string& key, const std::vector<int64_t>& list) {
  (*value_)[key].push_back(list);
  return *this;
}

std::string JsonObject::dump(int indent) const { return engram::dump(*value_, indent, false); }

Json JsonObject::finish(std::string source) && {
  Json json;
  json.document_ =
      std::make_shared<Json::Document>(Json::Document{std::move(*value_), std::move(source)});
  json.value_ = &json.document_->root;
  return json;
}

}  // namespace engram
