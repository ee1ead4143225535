#pragma once

// What one CUDA thread does in an update with int8 moments. See Note [Int8 moments].

#include "kernels/cuda/work.h"

namespace overspill::kernels::cuda {

inline constexpr std::size_t kThreadsOfAMomentBlock = kMomentBlock / kVector;

/// The shared memory of a CUDA block. CUDA requires that it has no constructor.
struct Int8Board {
  // NOLINTBEGIN(modernize-avoid-c-arrays)
  std::uint32_t most[kThreads];
  std::uint32_t below_least[kThreads];
  float most_ratio[kThreads];
  // NOLINTEND(modernize-avoid-c-arrays)
};

/// A thread's part in updating `kThreads` vectors, from `start` on in a segment. All threads of the
/// CUDA block must finish a phase before any starts the next.
class Int8Thread {
 public:
  OVERSPILL_ANYWHERE Int8Thread(const AdamArrays& arrays, const AdamSegment& segment,
                                std::size_t start, std::size_t thread)
      : arrays_(arrays),
        segment_(segment),
        thread_(thread),
        leader_(thread - thread % kThreadsOfAMomentBlock),
        index_(start + thread * kVector),
        left_(index_ < segment.count ? segment.count - index_ : 0) {}

  OVERSPILL_ANYWHERE void decode_and_advance(Int8Board& board) {
    Range range;
    if (left_ > 0) {
      const std::size_t at = segment_.first + index_;
      codes_ = load(arrays_.codes + at, left_);
      const BlockScale scale = arrays_.scales[at / kMomentBlock];
      for (std::size_t j = 0; j < kVector; ++j) decode(codes_.at[j], scale, m_.at[j], v_.at[j]);
      advance(arrays_, segment_, index_, m_, v_);
      for (const float value : v_.at) range.include(value);
    }
    board.most[thread_] = range.most;
    board.below_least[thread_] = range.below_least;
  }

  OVERSPILL_ANYWHERE void take_rungs(Int8Board& board) {
    Range range;
    for (std::size_t other = leader_; other < leader_ + kThreadsOfAMomentBlock; ++other) {
      range.include(Range{board.most[other], board.below_least[other]});
    }
    ladder_ = range.ladder();
    float most = 0;
    for (std::size_t j = 0; j < kVector; ++j) {
      codes_.at[j] = static_cast<std::uint16_t>(rung_for(v_.at[j], ladder_, noise(j)));
      m_.at[j] = ratio_for(m_.at[j], codes_.at[j], ladder_);
      most = fmaxf(most, fabsf(m_.at[j]));
    }
    board.most_ratio[thread_] = most;
  }

  OVERSPILL_ANYWHERE void write_codes(const Int8Board& board) {
    if (left_ == 0) return;
    float most = 0;
    for (std::size_t other = leader_; other < leader_ + kThreadsOfAMomentBlock; ++other) {
      most = fmaxf(most, board.most_ratio[other]);
    }
    const float step = ratio_step_for(most);
    const float steps = steps_in_one(step);
    for (std::size_t j = 0; j < kVector; ++j) {
      codes_.at[j] = code_for(m_.at[j], steps, codes_.at[j], noise(j));
    }
    const std::size_t at = segment_.first + index_;
    store(codes_, arrays_.codes + at, left_);
    if (thread_ == leader_) arrays_.scales[at / kMomentBlock] = {ladder_, step};
  }

 private:
  OVERSPILL_ANYWHERE std::uint32_t noise(std::size_t j) const {
    return noise_at(segment_.seed, index_ + j);
  }

  const AdamArrays& arrays_;
  const AdamSegment& segment_;
  std::size_t thread_;
  std::size_t leader_;  // The first thread of its block of moments.
  std::size_t index_;
  std::size_t left_;
  std::uint32_t ladder_ = 0;
  Vector<float> m_{};
  Vector<float> v_{};
  Vector<std::uint16_t> codes_{};
};

}  // namespace overspill::kernels::cuda
