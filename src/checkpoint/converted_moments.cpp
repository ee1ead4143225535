#include "src/checkpoint/converted_moments.h"

#include <cstring>

#include "kernels/compact.h"
#include "src/state/field_reader.h"

namespace overspill::detail {

void ConvertedMoments::fill(const SavedTensor& tensor, const TypedPlane& plane, const Extent& part,
                            std::byte* out) {
  for (const Extent& block : part.pieces(kernels::kMomentBlock)) {
    if (tensor_ != &tensor || chunk_.overlap(block).count < block.count)
      decode_chunk(tensor, block.first);
    encode_block(plane, block, out + plane.bytes_of(block.first - part.first));
  }
}

void ConvertedMoments::decode_chunk(const SavedTensor& tensor, std::uint64_t first) {
  tensor_ = &tensor;
  chunk_ = Extent{first, kChunkElements}.overlap({0, tensor.spec.elements()});
  for (const auto& [field, values] :
       {std::pair{Field::ExpAvg, &exp_avg_}, {Field::ExpAvgSq, &exp_avg_sq_}}) {
    values->resize(chunk_.count);
    stored_.read(tensor, field, DType::Float32, chunk_,
                 reinterpret_cast<std::byte*>(values->data()));
  }
}

void ConvertedMoments::encode_block(const TypedPlane& plane, const Extent& block,
                                    std::byte* out) const {
  const float* m = &exp_avg_[block.first - chunk_.first];
  const float* v = &exp_avg_sq_[block.first - chunk_.first];
  const bool first = plane.plane == Plane::ExpAvg;
  const auto give = [&](const void* from) { std::memcpy(out, from, plane.bytes_of(block.count)); };
  if (plane.type == ElementType::Float32) return give(first ? m : v);

  const std::uint32_t seed = rounding_seed(tensor_->spec, tensor_->step(), block.first);
  if (plane.type == ElementType::BFloat16) {
    std::array<BFloat16, kernels::kMomentBlock> short_m;
    std::array<BFloat16, kernels::kMomentBlock> short_v;
    for (std::size_t i = 0; i < block.count; ++i) {
      kernels::round_moments(m[i], v[i], kernels::noise_at(seed, i), short_m[i], short_v[i]);
    }
    return give(first ? short_m.data() : short_v.data());
  }
  std::array<std::uint16_t, kernels::kMomentBlock> codes{};
  const kernels::BlockScale scale = kernels::encode_block(m, v, block.count, seed, codes.data());
  plane.plane == Plane::MomentCodes ? give(codes.data()) : give(&scale);
}

}  // namespace overspill::detail
