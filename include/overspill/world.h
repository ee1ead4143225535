#pragma once

#include <chrono>
#include <filesystem>
#include <memory>
#include <string>

namespace overspill {

/// A key-value store through which ranks find each other. It is used only while an engine is
/// built. Implement it to meet through MPI, a scheduler or a store that you already have.
class Rendezvous {
 public:
  virtual ~Rendezvous() = default;

  virtual void set(const std::string& key, const std::string& value) = 0;

  /// Waits for the key. Throws if it has not come within the timeout.
  virtual std::string get(const std::string& key, std::chrono::milliseconds timeout) = 0;

  /// Says that every rank has read the key.
  virtual void forget(const std::string& /*key*/) {}

  /// Meets in a directory that all ranks can see and no other job uses.
  static std::shared_ptr<Rendezvous> in_directory(const std::filesystem::path& directory);
};

/// This process's place in the job. The default is a job of one rank.
struct World {
  int rank = 0;
  int size = 1;
  int local_rank = 0;  ///< Among the ranks of this machine. It picks the GPU.

  /// Needed when `size` is above one. Engines that share it must be built in the same order on
  /// every rank.
  std::shared_ptr<Rendezvous> rendezvous;

  /// Reads the variables of torchrun, mpirun or srun. Ranks meet in the directory that
  /// OVERSPILL_RENDEZVOUS names, or, if all are on this machine, in a temporary one. Otherwise
  /// `rendezvous` is left for you to set.
  static World from_environment();
};

}  // namespace overspill
