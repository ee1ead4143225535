add_library(overspill_nvme STATIC io_queue.cpp scratch_file.cpp striped_store.cpp thread_queue.cpp
                                  uring_queue.cpp)
target_link_libraries(overspill_nvme PUBLIC overspill_internal PRIVATE system::uring)
