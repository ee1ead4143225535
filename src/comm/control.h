#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <span>
#include <string>
#include <vector>

namespace overspill::detail {

/// Importing libraries and connecting GPUs can take longer than a short `timeout`.
inline std::chrono::milliseconds start_up_timeout(std::chrono::milliseconds timeout) {
  return std::max<std::chrono::milliseconds>(timeout, std::chrono::minutes(1));
}

/// The ranks' channel for small messages in host memory. Calls block, and throw RankError with
/// the rank's number when one is gone or silent for too long.
class Control {
 public:
  virtual ~Control() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;

  /// Every rank's message, in rank order.
  virtual std::vector<std::string> exchange(const std::string& message) = 0;

  virtual void broadcast(std::span<std::byte> bytes, int root) = 0;

  /// Offers a last message to the others' next `exchange`, for at most `patience`, and hangs up.
  /// Returns the messages of that exchange, or none if it did not come about.
  virtual std::vector<std::string> part(const std::string& message,
                                        std::chrono::milliseconds patience) noexcept = 0;
};

}  // namespace overspill::detail
