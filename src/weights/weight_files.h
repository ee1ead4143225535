#pragma once

#include "overspill/engine.h"

namespace overspill::detail {

inline constexpr const char* kWeightsFile = "model.safetensors";
inline constexpr const char* kWeightsIndex = "model.safetensors.index.json";

/// Checks that the files have every tensor of the model in its shape, and reads no weight yet.
WeightSource open_weights(const std::filesystem::path& path, const ModelSpec& model);

/// What an export needs of an engine. Every rank makes the same calls.
struct ExportSource {
  int rank = 0;
  std::function<void(TensorId, DType, std::span<std::byte> out, std::uint64_t first)> read;
  std::function<void(std::span<std::byte>)> broadcast;
};

/// If rank 0 cannot write, all ranks throw and the engine stays usable.
void export_weights(const ExportSource& source, const ModelSpec& model,
                    const std::filesystem::path& directory, std::optional<DType> dtype);

}  // namespace overspill::detail
