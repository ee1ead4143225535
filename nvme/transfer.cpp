#include "nvme/transfer.h"

#include <system_error>

namespace overspill::nvme {
namespace {

constexpr int kMostAttemptsWithoutProgress = 1000;

void resume(IoQueue& queue, Transfer rest, std::int64_t result) {
  if (result >= static_cast<std::int64_t>(rest.needed)) return rest.done("");
  // The rest of a short transfer starts at a whole block, to stay aligned.
  const std::size_t moved =
      result > 0 ? static_cast<std::size_t>(result) / kAlignment * kAlignment : 0;
  rest.attempts = moved > 0 ? 0 : rest.attempts + 1;
  const bool may_go_on = result > 0 || result == -EINTR || result == -EAGAIN;
  if (!may_go_on || rest.attempts > kMostAttemptsWithoutProgress) {
    return rest.done(result < 0 ? std::generic_category().message(static_cast<int>(-result))
                                : "the file is shorter than it was made");
  }
  rest.offset += moved;
  rest.needed -= moved;
  rest.buffer = rest.buffer.subspan(moved);
  carry_out(queue, rest);
}

}  // namespace

void carry_out(IoQueue& queue, const Transfer& transfer) {
  queue.submit({transfer.direction, transfer.file, transfer.offset, transfer.buffer,
                [&queue, transfer](std::int64_t result) { resume(queue, transfer, result); }});
}

}  // namespace overspill::nvme
