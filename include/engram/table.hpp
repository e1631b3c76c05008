// A table in C++. engram/table.h says what each call does.
#pragma once

#include <memory>
#include <optional>

#include "engram/overlay.hpp"

namespace engram {
inline namespace api {

/// Destroying it before Table::wait drops the lookup.
using PendingLookup = std::unique_ptr<engram_pending_lookup, void (*)(engram_pending_lookup*)>;

class Table {
 public:
  /// Takes ownership.
  explicit Table(engram_table* handle) : handle_(handle, engram_table_free) {}
  engram_table* get() const { return handle_.get(); }

  /// Both struct_size are set here.
  static Table load(engram_source source, engram_table_options options = {}) {
    source.struct_size = sizeof source;
    options.struct_size = sizeof options;
    engram_table* handle = nullptr;
    api::check(engram_table_load(&source, &options, &handle));
    return Table(handle);
  }
  static Table load(const std::string& path, const engram_table_options& options = {},
                    std::optional<int32_t> layer = {}) {
    engram_source source{};
    source.path = path.c_str();
    source.layer = layer ? &*layer : nullptr;
    return load(source, options);
  }

  engram_table_info info() const { return read_from(engram_table_get_info, get()); }
  engram_table_stats stats() const { return read_from(engram_table_get_stats, get()); }

  void set_num_threads(int32_t threads) const {
    api::check(engram_table_set_num_threads(get(), threads));
  }

  void set_overlay(std::span<const Overlay> overlays, engram_stream stream = nullptr) const {
    api::check(engram_table_set_overlay(get(), Overlay::list(overlays).data(), stream));
  }

  void lookup(const Tensor& row_ids, const Tensor& out, engram_stream stream = nullptr) const {
    api::check(engram_table_lookup(get(), row_ids.get(), out.get(), stream));
  }

  void lookup_stored(const Tensor& row_ids, const Tensor& out,
                     engram_stream stream = nullptr) const {
    api::check(engram_table_lookup_stored(get(), row_ids.get(), out.get(), stream));
  }

  void dequantize(const Tensor& stored, const Tensor& row_ids, const Tensor& out,
                  engram_stream stream = nullptr) const {
    api::check(engram_table_dequantize(get(), stored.get(), row_ids.get(), out.get(), stream));
  }

  [[nodiscard]] PendingLookup prefetch(const Tensor& row_ids, const Tensor& out,
                                       engram_stream stream = nullptr) const {
    engram_pending_lookup* handle = nullptr;
    api::check(engram_table_prefetch(get(), row_ids.get(), out.get(), stream, &handle));
    return {handle, engram_pending_lookup_free};
  }

  void wait(const PendingLookup& pending, engram_stream stream = nullptr) const {
    api::check(engram_table_wait(get(), pending.get(), stream));
  }

  void advise(const Tensor& row_ids, engram_stream stream = nullptr) const {
    api::check(engram_table_advise(get(), row_ids.get(), stream));
  }

  int64_t workspace_bytes(int64_t max_rows) const {
    int64_t bytes = 0;
    api::check(engram_table_workspace_bytes(get(), max_rows, &bytes));
    return bytes;
  }

  void reserve(int64_t max_rows, const Tensor& buffer = {}, engram_owner owner = {}) const {
    api::check(engram_table_reserve(get(), max_rows, buffer.get(), owner));
  }

  void check(engram_stream stream = nullptr) const {
    api::check(engram_table_check(get(), stream));
  }
  void poll() const { api::check(engram_table_poll(get())); }

 private:
  std::unique_ptr<engram_table, void (*)(engram_table*)> handle_;
};

}  // namespace api
}  // namespace engram
