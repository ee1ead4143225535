#pragma once

namespace overspill {

/// For a handler of SIGINT, where it is safe to call. Each call of an engine that is running goes
/// on while it makes progress. One that stands still for three seconds, waiting for a rank, a drive
/// or the device, throws InterruptedError, which ends the job. Later calls are not affected.
void interrupt() noexcept;

}  // namespace overspill
