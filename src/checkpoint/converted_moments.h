#pragma once

#include "src/checkpoint/stored_state.h"

namespace overspill::detail {

/// A checkpoint's moments in another type, or other blocks, than they were saved in. They are
/// rounded as an update rounds them, so the result does not depend on the ranks that ask.
class ConvertedMoments {
 public:
  explicit ConvertedMoments(StoredState& stored) : stored_(stored) {}

  /// `part` starts at one of the engine's blocks, and ends with one or with the engine's tensor.
  void fill(const SavedTensor& tensor, const TypedPlane& plane, const Extent& part, std::byte* out);

 private:
  void decode_chunk(const SavedTensor& tensor, std::uint64_t first);
  void encode_block(const TypedPlane& plane, const Extent& block, std::byte* out) const;

  StoredState& stored_;

  // The chunk that was decoded last. A tile may be much smaller than a block of the file.
  const SavedTensor* tensor_ = nullptr;
  Extent chunk_;
  std::vector<float> exp_avg_;
  std::vector<float> exp_avg_sq_;
};

}  // namespace overspill::detail
