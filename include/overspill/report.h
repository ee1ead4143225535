#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace overspill {

/// A reason why the engine's work did not hide behind the trainer's.
struct Diagnosis {
  std::string kind;  ///< "small units", "slow link", "bad wrapping" or "forced synchronisation".
  std::string text;  ///< The evidence and the remedy.
};

/// Where this rank's time went, in seconds for a mean step. It leaves out saves, loads, and the
/// first step if there are more.
struct Report {
  std::uint64_t steps = 0;
  double step_seconds = 0;
  std::map<std::string, double> stall_seconds;  ///< By cause, as in `Stats`.

  /// By lane: "disk", "host update", "copies up", "copies down", "device update", "collectives".
  std::map<std::string, double> busy_seconds;
  std::vector<Diagnosis> diagnoses;

  /// In words.
  std::string describe() const;
};

}  // namespace overspill
