// An overlay in C++. engram/overlay.h says what each call does.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "engram/overlay.h"
#include "engram/tensor.hpp"

namespace engram {
inline namespace api {

class Overlay {
 public:
  /// Takes ownership.
  explicit Overlay(engram_overlay* handle) : handle_(handle, engram_overlay_free) {}
  engram_overlay* get() const { return handle_.get(); }

  /// `more` may name the layer or the table.
  static Overlay create(const Tensor& row_ids, const Tensor& values, const char* mode = "add",
                        engram_overlay_rows more = {}) {
    more = {sizeof more, row_ids.get(), values.get(), mode, more.layer, more.table};
    return made_by(engram_overlay_create, &more);
  }
  static Overlay load(const std::string& path) {
    return made_by(engram_overlay_load, path.c_str());
  }
  static Overlay join(std::span<const Overlay> overlays) {
    return made_by(engram_overlay_join, list(overlays).data());
  }
  Overlay part(int32_t index) const { return made_by(engram_overlay_part, get(), index); }

  void save(const std::string& path) const { api::check(engram_overlay_save(get(), path.c_str())); }

  engram_overlay_info info(int32_t index = 0) const {
    engram_overlay_info result{};
    result.struct_size = sizeof result;
    api::check(engram_overlay_get_info(get(), index, &result));
    return result;
  }

  /// For the `overlays` of a struct of options.
  static std::vector<engram_overlay*> list(std::span<const Overlay> overlays) {
    std::vector<engram_overlay*> handles;
    for (const Overlay& overlay : overlays) handles.push_back(overlay.get());
    handles.push_back(nullptr);
    return handles;
  }

 private:
  template <class Make, class... Arguments>
  static Overlay made_by(Make make, Arguments... arguments) {
    engram_overlay* handle = nullptr;
    api::check(make(arguments..., &handle));
    return Overlay(handle);
  }

  std::shared_ptr<engram_overlay> handle_;
};

}  // namespace api
}  // namespace engram
