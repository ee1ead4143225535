#pragma once

// Makes the stand-ins for CUDA and NCCL go wrong in the ways that the real libraries do.

#include <cstdint>
#include <map>
#include <string>

namespace overspill::standin {

enum class Mishap : std::uint8_t {
  None,
  Fails,   ///< The call returns an error, once.
  Sticks,  ///< So does every later call on that GPU, whose queued work is dropped.
  Hangs,   ///< A copy, a kernel or a collective is queued and never runs. An abort never returns.
};

inline constexpr int kAnyGpu = -1;

/// Arranges one mishap, and counts the calls, for as long as it lives.
class Misbehaviour {
 public:
  /// `call` is a function of either library, or "kernel". `number` counts its calls from 1.
  explicit Misbehaviour(Mishap mishap = Mishap::None, std::string call = "", int number = 1,
                        int gpu = kAnyGpu);
  Misbehaviour(const Misbehaviour&) = delete;
  Misbehaviour& operator=(const Misbehaviour&) = delete;
  ~Misbehaviour();

  std::map<std::string, int> calls() const;

  /// How often a call has blocked on a stream that was full.
  int full_streams() const;

  /// Lets a copy or a kernel that hangs go on.
  void release() const;
};

// For the stand-ins themselves.

/// Counts a call on this GPU, and says what becomes of it.
Mishap mishap_of(const char* call, int gpu);

bool is_spoiled(int gpu);
void hang();
void note_full_stream();

}  // namespace overspill::standin
