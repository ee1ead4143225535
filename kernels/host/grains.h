#pragma once

#include <cstddef>
#include <functional>
#include <vector>

namespace overspill::kernels {

/// Cuts a list of arrays into tasks, so that every thread gets the same number of them. Tasks
/// differ by at most one block of moments, and a task may cover parts of several arrays.
class Grains {
 public:
  /// `counts` has the elements of each array.
  Grains(std::vector<std::size_t> counts, std::size_t threads);

  std::size_t size() const { return size_; }

  using PartUse = std::function<void(std::size_t array, std::size_t first, std::size_t count)>;

  /// A part starts at a block, which is whole cache lines too, so no two threads write to either.
  void for_each_part(std::size_t grain, const PartUse& use) const;

 private:
  std::vector<std::size_t> counts_;
  std::vector<std::size_t> starts_;  // In blocks: of each array, and then the end.
  std::size_t size_ = 1;
};

}  // namespace overspill::kernels
