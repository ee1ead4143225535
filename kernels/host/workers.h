#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <vector>

namespace overspill::kernels {

/// Keeps the calling thread on these cores, where the system allows. None means anywhere.
void confine_thread(std::span<const int> cores);

/// A oneTBB arena of its own size on its own cores, whatever OMP_NUM_THREADS says.
class Workers {
 public:
  /// `threads` counts the one that calls `run`.
  Workers(int threads, const std::vector<int>& cores);
  ~Workers();

  std::size_t threads() const { return threads_; }

  /// Calls `task` with each index below `count`, and returns when all are done.
  void run(std::size_t count, const std::function<void(std::size_t)>& task);

 private:
  struct Arena;
  std::size_t threads_;
  std::unique_ptr<Arena> arena_;
};

}  // namespace overspill::kernels
