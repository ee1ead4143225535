#pragma once

#include <string>
#include <string_view>

namespace overspill {

/// What a DeepSpeed configuration means here. See docs/migrating.md.
struct DeepSpeedTranslation {
  std::string settings;  ///< A JSON object for `Config::set_json`.
  std::string training;  ///< One with batch sizes, clipping, the dtype and AdamW's values.
  std::string account;   ///< A line for each key: used, not needed here, or refused and why.

  /// Not empty if a key asks for other arithmetic than the engine's, so the job should not run.
  std::string refusal;

  /// Whether the JSON object has any of DeepSpeed's main keys.
  static bool applies_to(std::string_view json);

  /// Throws ConfigError, naming the key, for a value that makes no sense.
  static DeepSpeedTranslation of(std::string_view json);
};

}  // namespace overspill
