#pragma once

namespace overspill::nvme {

/// For a thread that mostly sleeps and only hands work on. Left behind a busy thread, it would
/// keep a drive or a link idle for a whole time slice. Since Linux 6.12, one that asks for short
/// slices goes first when it wakes, with no larger share. Older kernels ignore the request.
void wake_promptly();

}  // namespace overspill::nvme
