#pragma once

#include <filesystem>

#include "overspill/model.h"
#include "src/graph/meter.h"

namespace overspill::detail {

/// Writes Chrome's trace format, with a row for each lane and one for stalls. Throws IoError.
void write_trace(const std::filesystem::path& path, const std::vector<Span>& spans,
                 const ModelSpec& model, int rank);

}  // namespace overspill::detail
