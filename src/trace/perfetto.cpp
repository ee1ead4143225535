#include "src/trace/perfetto.h"

#include <fmt/core.h>

#include <fstream>

#include "overspill/error.h"
#include "src/settings/json.h"

namespace overspill::detail {

void write_trace(const std::filesystem::path& path, const std::vector<Span>& spans,
                 const ModelSpec& model, int rank) {
  std::ofstream file(path);
  file << fmt::format(
      R"({{"traceEvents": [{{"ph": "M", "pid": {0}, "name": "process_name", "args": {{"name": "rank {0}"}}}})",
      rank);
  for (std::size_t row = 0; row <= kLanes; ++row) {
    file
        << ",\n"
        << fmt::format(
               R"({{"ph": "M", "pid": {}, "tid": {}, "name": "thread_name", "args": {{"name": "{}"}}}})",
               rank, row + 1, row < kLanes ? kLaneNames.at(row) : "stalls");
  }
  for (const Span& span : spans) {
    const auto lane = static_cast<std::size_t>(span.lane);
    const bool stall = span.label == nullptr;
    std::string name = stall ? kLaneNames.at(lane) : span.label;
    if (span.unit) name = fmt::format("{}: {}", model[*span.unit].name, name);
    // Whole nanoseconds, so that neighbours do not overlap by a rounding error.
    const double start = std::round(span.start * 1e9) / 1e3;
    file
        << ",\n"
        << fmt::format(
               R"({{"ph": "X", "pid": {}, "tid": {}, "ts": {:.3f}, "dur": {:.3f}, "name": {}, "args": {{"bytes": {}}}}})",
               rank, (stall ? kLanes : lane) + 1, start, std::round(span.end * 1e9) / 1e3 - start,
               Json(name).dump(-1, ' ', false, Json::error_handler_t::replace), span.bytes);
  }
  if (!(file << "\n]}\n").flush()) {
    throw IoError(fmt::format("Cannot write the trace to '{}': {}. Give another path.",
                              path.string(), std::generic_category().message(errno)));
  }
}

}  // namespace overspill::detail
