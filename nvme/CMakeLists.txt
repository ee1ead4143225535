add_library(
  overspill_nvme STATIC checked_store.cpp direct_file.cpp io_queue.cpp scratch_file.cpp
                        striped_store.cpp thread_queue.cpp transfer.cpp uring_queue.cpp
                        wake_promptly.cpp)
target_link_libraries(overspill_nvme PUBLIC overspill_internal PRIVATE system::uring system::xxhash)
