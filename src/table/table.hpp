#pragma once

#include "description/layer.hpp"
#include "table/overlay_slot.hpp"
#include "table/placement.hpp"

namespace engram {

/// Throws unless rows and hidden states can have this type.
DType checked_activation(DType dtype);

/// A matrix whose rows are looked up by id, on one device. It lives in a shared_ptr, and any thread
/// may use it.
class Table : public std::enable_shared_from_this<Table> {
 public:
  /// `owner` keeps a borrowed matrix alive, if the caller gave one.
  Table(std::shared_ptr<Context> context, TableDescription description, DType dtype,
        TableOptions options, std::span<const Overlay> overlays, Buffer owner = nullptr);

  /// The same rows for a layer, which has a context and a dtype of its own.
  Table(std::shared_ptr<Context> context, const Table& other, DType dtype);

  ~Table() { context_->wait_idle(); }
  Table(const Table&) = delete;
  Table& operator=(const Table&) = delete;

  Context& context() const { return *context_; }
  Placement& placement() const { return *placement_; }
  const RowFormat& format() const { return placement_->format(); }
  const std::string& format_name() const { return format_name_; }
  const HeldRows& held() const { return placement_->held(); }
  DType dtype() const { return dtype_; }
  const Reservation& reservation() const { return reservation_; }
  OverlaySlot& overlay() const { return *overlay_; }

  /// Throws if an output lies in a table that was borrowed from the caller.
  void expect_outside(std::string_view name, const Tensor& out) const;

  /// For a lookup of up to `rows` rows; see Reservation.
  int64_t workspace_bytes(int64_t rows) const;
  void reserve(int64_t rows, const Tensor& buffer, Buffer owner);

  void lookup(const Tensor& row_ids, const Tensor& out, engram_stream stream);
  void lookup_stored(const Tensor& row_ids, const Tensor& out, engram_stream stream);

  void advise(const Tensor& row_ids, engram_stream stream);

  /// advise() for contiguous ids on the GPU, as the last step of a call.
  void advise_in_stream(IntArray ids, int64_t count, Lease& lease);

  /// `row_ids` is optional, unless the format needs them or there is an overlay.
  void dequantize(const Tensor& stored, const Tensor& row_ids, const Tensor& out,
                  engram_stream stream);

 private:
  // Each member may refer to those above it.
  std::shared_ptr<Context> context_;
  Buffer borrowed_owner_;
  std::vector<Tensor> borrowed_;  // the caller's arrays, if the rows are read there
  Buffer constants_;              // the format's, on the device
  std::shared_ptr<OverlaySlot> overlay_;
  std::shared_ptr<Placement> placement_;
  std::string format_name_;
  DType dtype_;
  Reservation reservation_;
};

}  // namespace engram
