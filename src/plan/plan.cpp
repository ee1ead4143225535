#include "overspill/plan.h"

#include <fmt/core.h>

#include "overspill/size.h"

namespace overspill {

std::string Plan::describe() const {
  constexpr std::string_view kRow = "{:<8}{:>11}{:>11}{:>11}{:>11}{:>11}{:>11}\n";
  const auto count = [](std::uint64_t whole) {
    const double millions = static_cast<double>(whole) / 1e6;
    return millions < 1e3 ? fmt::format("{:.4g} M", millions)
                          : fmt::format("{:.4g} B", millions / 1e3);
  };
  std::string text =
      fmt::format("{} parameters ({} trainable), stage {}, {} rank{} on {}\n", count(parameters),
                  count(trainable_parameters), stage, ranks, ranks == 1 ? "" : "s", device);
  text += fmt::format(kRow, "per rank", "weights", "gradients", "optimizer", "buffers", "total",
                      "budget");
  const auto cell = [](std::uint64_t bytes) { return bytes == 0 ? "-" : format_size(bytes); };
  for (const Tier tier : kTiers) {
    text += fmt::format(kRow, name_of(tier), cell(weight_bytes[tier]), cell(gradient_bytes[tier]),
                        cell(optimizer_bytes[tier]), cell(total_bytes[tier] - state_bytes(tier)),
                        cell(total_bytes[tier]), cell(budget_bytes[tier]));
  }
  for (const Tier tier : {Tier::Host, Tier::Nvme}) {
    if (kept_activation_bytes[tier] == 0) continue;
    text += fmt::format("{} of the {} buffers hold activations until backward.\n",
                        format_size(kept_activation_bytes[tier]), name_of(tier));
  }
  return text + fmt::format("{} of the device is assumed to hold activations.",
                            format_size(activation_bytes));
}

}  // namespace overspill
