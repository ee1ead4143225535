#include <fmt/core.h>

#include "src/checkpoint/save_and_load.h"

namespace overspill::detail {
namespace {

/// The first letter of a rank's message.
enum Ending : char { kFine = 'f', kDamage = 'd', kMisuse = 'm', kOther = 'o' };

std::exception_ptr heard_from(std::size_t rank, const std::string& message) {
  const std::string text = fmt::format("Rank {}: {}", rank, message.substr(1));
  if (message[0] == kDamage) return std::make_exception_ptr(CheckpointError(text));
  if (message[0] == kMisuse) return std::make_exception_ptr(UsageError(text));
  return std::make_exception_ptr(IoError(text));
}

}  // namespace

std::vector<std::string> on_every_rank(LiveState& state, const char* stage,
                                       const std::function<std::string()>& part) {
  std::exception_ptr own;
  std::string message;
  const auto note = [&](char ending, const std::string& text) {
    own = std::current_exception();
    message = ending + text;
  };
  try {
    note(kFine, part());
    own = nullptr;
  } catch (const CheckpointError& error) {
    note(kDamage, error.what());
  } catch (const UsageError& error) {
    note(kMisuse, error.what());
  } catch (const std::exception& error) {
    note(kOther, error.what());
  }
  std::vector<std::string> all = state.meet(stage, message);
  if (own) throw RecoverableError{own};
  for (std::size_t rank = 0; rank < all.size(); ++rank) {
    if (all[rank].at(0) != kFine) throw RecoverableError{heard_from(rank, all[rank])};
    all[rank].erase(0, 1);
  }
  return all;
}

}  // namespace overspill::detail
