#include "nvme/direct_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "nvme/io_queue.h"

namespace overspill::nvme {

bool enable_direct_io(int file) {
#ifdef STATX_DIOALIGN
  struct statx facts {};
  if (statx(file, "", AT_EMPTY_PATH, STATX_DIOALIGN, &facts) == 0 &&
      (facts.stx_mask & STATX_DIOALIGN) != 0) {
    const std::size_t needed = std::max(facts.stx_dio_offset_align, facts.stx_dio_mem_align);
    if (needed == 0 || needed > kAlignment) return false;
  }
#endif
  return fcntl(file, F_SETFL, fcntl(file, F_GETFL) | O_DIRECT) == 0;
}

int reserve_space(int file, std::uint64_t bytes) {
  const auto length = static_cast<off_t>(bytes);
  while (bytes > 0 && fallocate(file, 0, 0, length) != 0) {
    if (errno == EOPNOTSUPP) return ftruncate(file, length) == 0 ? 0 : errno;
    if (errno != EINTR) return errno;
  }
  return 0;
}

}  // namespace overspill::nvme
