// The hash in C++. engram/hasher.h says what each call does.
#pragma once

#include <memory>
#include <optional>

#include "engram/batch.hpp"
#include "engram/hasher.h"

namespace engram {
inline namespace api {

class Hasher {
 public:
  /// Takes ownership.
  explicit Hasher(engram_hasher* handle) : handle_(handle, engram_hasher_free) {}
  engram_hasher* get() const { return handle_.get(); }

  /// Both struct_size are set here.
  static Hasher load(engram_source source, engram_hasher_options options = {}) {
    source.struct_size = sizeof source;
    options.struct_size = sizeof options;
    engram_hasher* handle = nullptr;
    api::check(engram_hasher_load(&source, &options, &handle));
    return Hasher(handle);
  }
  static Hasher load(const std::string& path, const engram_hasher_options& options = {},
                     std::optional<int32_t> layer = {}) {
    engram_source source{};
    source.path = path.c_str();
    source.layer = layer ? &*layer : nullptr;
    return load(source, options);
  }

  engram_hasher_info info() const { return read_from(engram_hasher_get_info, get()); }

  void run(const Batch& batch, const Tensor& out, engram_stream stream = nullptr) const {
    const engram_batch tokens = batch.get();
    api::check(engram_hasher_run(get(), &tokens, out.get(), stream));
  }

  void check(engram_stream stream = nullptr) const {
    api::check(engram_hasher_check(get(), stream));
  }
  void poll() const { api::check(engram_hasher_poll(get())); }

 private:
  std::unique_ptr<engram_hasher, void (*)(engram_hasher*)> handle_;
};

}  // namespace api
}  // namespace engram
