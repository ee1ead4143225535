#include "src/settings/encoding.h"

#include <rapidjson/encodedstream.h>
#include <rapidjson/memorystream.h>

#include <utility>

#include "overspill/error.h"

namespace overspill::detail {
namespace {

/// An output stream. RapidJSON's own does arithmetic on a null pointer, which UBSan reports.
struct Utf8Text {
  using Ch = char;
  void Put(char byte) { text += byte; }  // NOLINT(readability-identifier-naming)
  std::string text;
};

}  // namespace

std::string as_utf8(std::string_view text) {
  rapidjson::MemoryStream bytes(text.data(), text.size());
  rapidjson::AutoUTFInputStream<unsigned, rapidjson::MemoryStream> characters(bytes);
  if (characters.GetType() == rapidjson::kUTF8) return std::string(text);
  using Transcoder = rapidjson::Transcoder<rapidjson::AutoUTF<unsigned>, rapidjson::UTF8<>>;
  Utf8Text utf8;
  while (characters.Peek() != 0 || bytes.Tell() < text.size()) {
    if (!Transcoder::Transcode(characters, utf8)) throw Error("it is not valid Unicode");
  }
  return std::move(utf8.text);
}

}  // namespace overspill::detail
