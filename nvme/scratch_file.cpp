#include "nvme/scratch_file.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <limits>
#include <map>
#include <system_error>

#include "nvme/direct_file.h"
#include "overspill/error.h"
#include "overspill/size.h"

namespace overspill::nvme {
namespace {

[[noreturn]] void refuse(const std::filesystem::path& directory, int error) {
  throw ConfigError(fmt::format(
      "Cannot make a scratch file in '{}': {}. Set nvme_dirs to writable directories on a drive.",
      directory.string(), std::generic_category().message(error)));
}

int open_nameless(const std::filesystem::path& directory) {
  int file = open(directory.c_str(), O_TMPFILE | O_EXCL | O_RDWR | O_CLOEXEC, 0600);
  if (file < 0 && (errno == EOPNOTSUPP || errno == EISDIR)) {
    std::string name = directory / "overspill-XXXXXX";
    file = mkostemp(name.data(), O_CLOEXEC);
    if (file >= 0) unlink(name.c_str());
  }
  if (file < 0) refuse(directory, errno);
  return file;
}

}  // namespace

std::uint64_t scratch_capacity(std::span<const std::filesystem::path> directories) {
  struct Drive {
    std::uint64_t free = 0;
    std::uint64_t directories = 0;
  };
  std::map<dev_t, Drive> drives;
  for (const auto& directory : directories) {
    if (mkdir(directory.c_str(), 0777) != 0 && errno != EEXIST) refuse(directory, errno);
    const ScratchFile trial(directory, 0);
    struct statfs system {};
    struct stat file {};
    if (fstatfs(trial.descriptor(), &system) != 0 || fstat(trial.descriptor(), &file) != 0) {
      refuse(directory, errno);
    }
    if (system.f_type == TMPFS_MAGIC || system.f_type == RAMFS_MAGIC) {
      throw ConfigError(fmt::format(
          "'{}' is on tmpfs, which is RAM and not a drive. Set nvme_dirs to a directory on a "
          "drive, or place the state on the host.",
          directory.string()));
    }
    Drive& drive = drives[file.st_dev];
    drive.free = system.f_bavail * static_cast<std::uint64_t>(system.f_bsize);
    ++drive.directories;
  }
  std::uint64_t each = drives.empty() ? 0 : std::numeric_limits<std::uint64_t>::max();
  for (const auto& [device, drive] : drives) each = std::min(each, drive.free / drive.directories);
  return each * directories.size();
}

ScratchFile::ScratchFile(std::filesystem::path directory, std::uint64_t bytes)
    : directory_(std::move(directory)), descriptor_(open_nameless(directory_)) {
  if (const int error = reserve_space(descriptor_, bytes); error != 0) {
    close(descriptor_);
    throw CapacityError(fmt::format(
        "Cannot reserve {} in '{}': {}. Free some space, or add drives to nvme_dirs.",
        format_size(bytes), directory_.string(), std::generic_category().message(error)));
  }
  direct_ = enable_direct_io(descriptor_);
}

ScratchFile::~ScratchFile() {
  close(descriptor_);
}

}  // namespace overspill::nvme
