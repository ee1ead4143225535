#include "src/checkpoint/converted_moments.h"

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
  const std::size_t at = block.first - chunk_.first;
  encode_moments(plane, &exp_avg_[at], &exp_avg_sq_[at], block.count,
                 rounding_seed(tensor_->spec, tensor_->step(), block.first), out);
}

}  // namespace overspill::detail
