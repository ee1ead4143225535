#include "src/trace/diagnosis.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "overspill/size.h"

namespace overspill {
namespace detail {
namespace {

/// A cause is reported only if it takes at least this share of a step.
constexpr double kNotable = 0.1;

std::string size_text(double bytes) {
  return format_size(static_cast<std::uint64_t>(bytes));
}

class Examiner {
 public:
  Examiner(const Activity& window, const Layout& layout, const MemoryMap& map, const Plan& plan)
      : a_(window), layout_(layout), plan_(plan) {
    for (std::size_t unit = 0; unit < layout.units(); ++unit) {
      double bytes = 0;
      for (const std::size_t flat : layout.flats_of(unit)) {
        bytes += static_cast<double>(map.cells[flat].in_weight_slot.region.bytes);
      }
      unit_bytes_.push_back(bytes);
      fetched_units_ += map.resident[unit] ? 0 : 1;
    }
  }

  std::vector<Diagnosis> run(const std::optional<Machine>& assumed) {
    check_synchronisation();
    check_wrapping();
    check_links(assumed);
    // The causes above also make fetches late, and their remedies are better, so they come first.
    if (found_.empty()) check_unit_time();
    return found_;
  }

 private:
  static std::size_t at(Lane lane) { return static_cast<std::size_t>(lane); }
  double share(double seconds) const { return seconds / a_.seconds; }
  double stalled() const { return std::accumulate(a_.stalled.begin(), a_.stalled.end(), 0.0); }
  double all_bytes() const { return std::accumulate(unit_bytes_.begin(), unit_bytes_.end(), 0.0); }

  void check_synchronisation() {
    if (a_.forced_steps >= a_.steps / 2 && share(a_.forced_seconds) >= kNotable / 2) {
      found_.push_back(
          {"forced synchronisation",
           fmt::format("The trainer spent {:.0f}% of the time in synchronize(), or reading or "
                       "writing weights, in {:.0f} of {:.0f} steps. That runs the update before "
                       "the next forward pass instead of under it. Do it less often.",
                       100 * share(a_.forced_seconds), a_.forced_steps, a_.steps)});
    } else if (a_.fetches >= 8 * a_.steps && a_.drained_fetches >= 0.9 * a_.fetches) {
      found_.push_back(
          {"forced synchronisation",
           fmt::format("The trainer's stream had run dry at {:.0f}% of its units, so the device "
                       "idles between them. Look for item(), cpu(), a print of a tensor or a "
                       "synchronize inside the model. If there is none, use a larger batch.",
                       100 * a_.drained_fetches / a_.fetches)});
    }
  }

  void check_wrapping() {
    constexpr double kTinyBytes = 256e3;
    const auto largest = std::max_element(unit_bytes_.begin(), unit_bytes_.end());
    const auto tiny = std::count_if(unit_bytes_.begin(), unit_bytes_.end(),
                                    [&](double bytes) { return bytes < kTinyBytes; });
    if (*largest > 0.6 * all_bytes() && share(stalled()) >= kNotable) {
      found_.push_back(
          {"bad wrapping",
           fmt::format("The unit '{}' has {:.0f}% of the weights ({}), and nothing is large enough "
                       "to hide its fetch and its update. List smaller modules in units.",
                       layout_.unit(largest - unit_bytes_.begin()).name,
                       100 * *largest / all_bytes(), size_text(*largest))});
    } else if (tiny >= 200 && fetched_units_ > 0) {
      found_.push_back(
          {"bad wrapping", fmt::format("{} of the {} units are under {}, and each costs a fetch of "
                                       "its own. List whole blocks in units.",
                                       tiny, layout_.units(), size_text(kTinyBytes))});
    }
  }

  /// What this rank sends over the lane's link.
  double link_bytes(Lane lane) const {
    const double ranks = plan_.ranks;
    return a_.bytes[at(lane)] * (lane == Lane::Collectives ? (ranks - 1) / ranks : 1);
  }

  void check_link(Lane lane, double expected_seconds, const char* what, const char* remedy) {
    constexpr double kLargeTransfer = 200e3;  // Smaller ones measure latency.
    const double busy = a_.busy[at(lane)];
    if (!(expected_seconds > 0 && expected_seconds < busy / 2) ||
        share(a_.stalled[at(lane)]) < kNotable / 2 ||
        a_.bytes[at(lane)] < kLargeTransfer * a_.operations[at(lane)]) {
      return;
    }
    found_.push_back(
        {"slow link", fmt::format("{} moved {}/s for this rank, where {}/s was "
                                  "assumed. {}",
                                  what, size_text(link_bytes(lane) / busy),
                                  size_text(link_bytes(lane) / expected_seconds), remedy)});
  }

  void check_links(const std::optional<Machine>& assumed) {
    // PCIe 4 with 16 lanes, and a drive that is not SATA. The CPU device has no links.
    const double link = plan_.device == "cpu" ? 0 : 20e9;
    const Machine machine = assumed.value_or(Machine{
        .pcie_bandwidth = link, .fabric_bandwidth = link, .nvme_read = 1.2e9, .nvme_write = 0.8e9});
    const double written = a_.disk_written_bytes;
    check_link(Lane::Disk,
               plan_.ranks * ((link_bytes(Lane::Disk) - written) / machine.nvme_read +
                              written / machine.nvme_write),
               "The drives", "Measure each with 'overspill probe', or add more to nvme_dirs.");
    constexpr const char* kPcie =
        "Check the slot's width and generation with nvidia-smi -q, and the NUMA node with "
        "'overspill probe'.";
    check_link(Lane::Up, link_bytes(Lane::Up) / machine.pcie_bandwidth, "Copies to the device",
               kPcie);
    check_link(Lane::Down, link_bytes(Lane::Down) / machine.pcie_bandwidth,
               "Copies from the device", kPcie);
    check_link(Lane::Collectives, link_bytes(Lane::Collectives) / machine.fabric_bandwidth,
               "Collectives", "Check nvidia-smi topo -m, and whether one rank is slower.");
  }

  void check_unit_time() {
    const auto weights = [&](Tier tier) { return static_cast<double>(plan_.weight_bytes[tier]); };
    const bool gathers = plan_.ranks > 1 && fetched_units_ > 0;
    double fetch_seconds = 0;
    double waited = 0;
    for (const auto& [lane, bytes] : {std::pair{Lane::Disk, weights(Tier::Nvme)},
                                      {Lane::Up, weights(Tier::Nvme) + weights(Tier::Host)},
                                      {Lane::Collectives, gathers ? all_bytes() : 0}}) {
      if (bytes == 0 || a_.bytes[at(lane)] == 0) continue;
      const double each = bytes / static_cast<double>(layout_.units());
      fetch_seconds = std::max(fetch_seconds, each * a_.busy[at(lane)] / a_.bytes[at(lane)]);
      waited += a_.stalled[at(lane)];
    }
    // Forward takes about a quarter of the time, for half of the fetches.
    const double forward_seconds = (a_.seconds - stalled()) / a_.fetches / 2;
    if (share(waited) < kNotable || !(fetch_seconds > forward_seconds)) return;
    found_.push_back(
        {"small units",
         fmt::format("A unit's forward pass takes about {:.3g} ms, too little to hide the {:.3g} "
                     "ms of the next one's fetch. Put {:.1f} times the tokens in a micro-batch, or "
                     "the weights on a faster tier.",
                     1e3 * forward_seconds, 1e3 * fetch_seconds, fetch_seconds / forward_seconds)});
  }

  const Activity& a_;
  const Layout& layout_;
  const Plan& plan_;
  std::vector<double> unit_bytes_;
  std::size_t fetched_units_ = 0;
  std::vector<Diagnosis> found_;
};

}  // namespace

Report make_report(const Activity& window, const Layout& layout, const MemoryMap& map,
                   const Plan& plan, const std::optional<Machine>& assumed) {
  if (window.steps < 1) return {};
  return {static_cast<std::uint64_t>(window.steps), window.seconds / window.steps,
          window.stalls_by_cause(window.steps), window.busy_by_lane(window.steps),
          Examiner(window, layout, map, plan).run(assumed)};
}

}  // namespace detail

std::string Report::describe() const {
  if (steps == 0) return "There is nothing to report before the first step.";
  const auto shares = [&](const std::map<std::string, double>& seconds) {
    std::vector<std::pair<std::string, double>> sorted(seconds.begin(), seconds.end());
    std::sort(sorted.begin(), sorted.end(), [](auto& a, auto& b) { return a.second > b.second; });
    std::vector<std::string> parts;
    for (const auto& [name, time] : sorted) {
      const double percent = 100 * time / step_seconds;
      if (percent >= 0.5) parts.push_back(fmt::format("{} {:.0f}%", name, percent));
    }
    return parts.empty() ? "nothing" : fmt::format("{}", fmt::join(parts, ", "));
  };
  double own = step_seconds;
  for (const auto& [cause, seconds] : stall_seconds) own -= seconds;
  std::string text = fmt::format(
      "A step took {:.3g} s (mean of {}), {:.0f}% of it in the trainer's own work.\n"
      "Stalled for: {}.\nBusy meanwhile: {}.",
      step_seconds, steps, 100 * std::max(own, 0.0) / step_seconds, shares(stall_seconds),
      shares(busy_seconds));
  for (const auto& [kind, evidence] : diagnoses) {
    text += fmt::format("\nOverlap fails, {}: {}", kind, evidence);
  }
  return diagnoses.empty() ? text + "\nNone of the usual faults of overlap shows." : text;
}

}  // namespace overspill
