// A libFuzzer target for each parser, picked by the input's first letter. A parser may refuse its
// input with an Error, and do nothing worse.

#include <cstdlib>

#include "overspill/overspill.h"
#include "src/files/manifest.h"
#include "src/files/safetensors.h"
#include "src/settings/json.h"

namespace overspill {
namespace {

void require(bool holds) {
  if (!holds) std::abort();
}

void parse_header(std::string_view text) {
  constexpr std::uint64_t kDataBytes = 16;
  const std::uint64_t size = 8 + text.size() + kDataBytes;
  for (const auto& [name, tensor] : detail::parse_safetensors_header(text, size)) {
    require(tensor.offset <= size && tensor.bytes <= size - tensor.offset);
  }
}

void parse_manifest(std::string_view text) {
  // Sealed here, since no fuzzer would find the checksum.
  const auto manifest = detail::Manifest::parse(detail::seal_manifest("{" + std::string(text)));
  for (const detail::SavedFile& file : manifest.files) {
    require(std::filesystem::path(file.name).filename() == file.name && file.name != "..");
  }
  require(detail::Manifest::parse(manifest.to_text()).to_text() == manifest.to_text());
}

void parse(char kind, std::string_view text) {
  if (kind == 'h') parse_header(text);
  if (kind == 'm') parse_manifest(text);
  if (kind == 'z') require(parse_size(text) >> 63U == 0);
  if (kind == 'p') Machine::from_json(text).to_json();
  if (kind == 's') Config().set_json(text);
  if (kind == 'd' && DeepSpeedTranslation::applies_to(text)) {
    Config().set_json(DeepSpeedTranslation::of(text).settings);
  }
}

}  // namespace
}  // namespace overspill

extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  try {
    if (size > 0) overspill::parse(data[0], {data + 1, size - 1});
  } catch (const overspill::Error&) {
    return 0;
  }
  return 0;
}
