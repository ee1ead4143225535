#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>

namespace overspill {

namespace detail {
struct StashTicket;
}

/// Tells the engine when a group of micro-batches will want a buffer back, so that it can prefetch:
/// the greatest depth first, then the lowest micro-batch, then the newest buffer.
struct StashOrder {
  std::uint64_t depth = 0;  ///< It grows along the forward pass, as a block's number does.
  std::uint64_t micro_batch = 0;
};

/// A handle to a buffer that `Engine::put_away` holds. The buffer is freed when the last copy of
/// the handle is released or destroyed. That never waits for the engine, and is safe after it
/// closes.
class Stash {
 public:
  std::size_t bytes() const { return bytes_; }
  void release() noexcept { ticket_.reset(); }

 private:
  friend class Engine;
  Stash(std::shared_ptr<const detail::StashTicket> ticket, std::size_t bytes)
      : ticket_(std::move(ticket)), bytes_(bytes) {}

  std::shared_ptr<const detail::StashTicket> ticket_;
  std::size_t bytes_;
};

}  // namespace overspill
