#include "src/checkpoint/attachments.h"

#include <fcntl.h>
#include <fmt/core.h>

#include <fstream>

#include "src/files/plain_paths.h"

namespace overspill::detail {
namespace {

namespace fs = std::filesystem;

/// None if the file cannot be read.
std::optional<SavedFile> record_of(const fs::path& directory, const std::string& name) {
  SavedFile record{name, 0, {}};
  std::ifstream file(directory / name, std::ios::binary);
  std::string block(kBlockBytes, 0);
  while (const std::streamsize count = file.read(block.data(), std::ssize(block)).gcount()) {
    const auto bytes = std::as_bytes(std::span(block).first(static_cast<std::size_t>(count)));
    record.bytes += bytes.size();
    record.checksums += checksum_of(bytes);
  }
  return file.eof() && !file.bad() ? std::optional(record) : std::nullopt;
}

}  // namespace

SavedFile attach(const fs::path& directory, const std::string& name, BlockRing& ring) {
  if (!is_plain_path(name)) {
    throw UsageError(
        fmt::format("Cannot attach '{}'. Name a file by its path inside the checkpoint.", name));
  }
  for (fs::path path = name; !path.empty(); path = path.parent_path()) {
    ring.sync(std::make_shared<OpenFile>(directory / path, O_RDONLY));
  }
  if (const std::optional<SavedFile> record = record_of(directory, name)) return *record;
  throw IoError(fmt::format("Cannot read '{}'. Check that it is a file, and check the drive.",
                            (directory / name).string()));
}

void verify_attachment(const fs::path& directory, const SavedFile& record) {
  const std::optional<SavedFile> found = record_of(directory, record.name);
  if (found && found->checksums == record.checksums) return;
  throw damaged(directory / record.name,
                found ? "it does not match its checksum" : "it cannot be read");
}

}  // namespace overspill::detail
