#pragma once

namespace overspill::nvme {

/// Asks for short time slices, for a thread that mostly sleeps and only hands work on. If it had to
/// wait behind a busy thread, a drive or a link would be idle for a whole slice. Since Linux 6.12,
/// a thread with short slices runs first when it wakes, and gets no more CPU time in all. Older
/// kernels ignore the request.
void wake_promptly();

}  // namespace overspill::nvme
