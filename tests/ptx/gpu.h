#pragma once

// Runs translated kernels, and throws `Fault` where a GPU would trap or could give other bits. It
// does not model ptxas, timing, or races in global memory.

#include <map>
#include <set>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "tests/ptx/thread.h"

namespace overspill::ptx {

struct Fault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// One PTX file.
struct Module {
  std::map<std::string, Kernel> kernels;
  std::vector<std::string> unknown;  ///< The instructions that were not translated.
};

const std::map<std::string, Module>& modules();

/// The CUDA runtime of these tests launches on it for as long as it lives.
class Gpu {
 public:
  explicit Gpu(const std::string& module, u64 mutant = 0);
  Gpu(const Gpu&) = delete;
  Gpu& operator=(const Gpu&) = delete;
  ~Gpu();

  static Gpu& current();

  /// Makes these bytes the only global memory, in place of any earlier ones.
  void map(const std::vector<std::span<std::byte>>& arrays);

  /// The fewest bytes that one load or store has moved in each of those arrays, or SIZE_MAX.
  std::size_t narrowest(std::size_t array) const { return arrays_.at(array).narrowest; }

  void load(const std::string& kernel) { loaded_.insert(kernel); }
  void launch(const std::string& kernel, unsigned grid_x, unsigned grid_y, unsigned threads,
              const void* argument);

  const std::set<std::string>& loaded() const { return loaded_; }
  const std::set<std::string>& launched() const { return launched_; }

 private:
  friend struct Thread;

  struct Array {
    std::span<std::byte> bytes;
    std::size_t narrowest = SIZE_MAX;
  };

  /// Who has used a byte of shared memory. A phase lasts from one barrier to the next.
  struct History {
    static constexpr u64 kSeveral = ~u64{0};
    u64 written_in = 0, writer = 0, read_in = 0, reader = 0;
  };

  void run_block(const Kernel& kernel, std::vector<Thread>& threads);

  const Module& module_;
  u64 mutant_;
  std::vector<Array> arrays_;
  std::set<std::string> loaded_;
  std::set<std::string> launched_;

  // Of the block that is running.
  std::vector<std::byte> argument_;
  std::vector<std::byte> shared_;
  std::vector<History> histories_;
  std::vector<u64> registers_;
  u64 phase_ = 0;
};

}  // namespace overspill::ptx
