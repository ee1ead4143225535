add_library(overspill_engine STATIC)
set_target_properties(overspill_engine PROPERTIES UNITY_BUILD_MODE GROUP)
target_include_directories(overspill_engine SYSTEM PRIVATE ${RAPIDJSON_INCLUDE_DIR})
target_link_libraries(
  overspill_engine
  PUBLIC overspill_headers
  PRIVATE overspill_kernels overspill_offload system::gloo system::xxhash
          nlohmann_json::nlohmann_json)

# Adds the named sources of a folder. Those of a group are compiled as one, which parses the large
# headers once.
function(overspill_sources group folder)
  list(TRANSFORM ARGN REPLACE "(.+)" "${folder}/\\1.cpp")
  target_sources(overspill_engine PRIVATE ${ARGN})
  set_source_files_properties(${ARGN} PROPERTIES UNITY_GROUP ${group})
endfunction()

# The layers, lowest first.
overspill_sources(parsers settings config deepspeed encoding json machine_file names size)
overspill_sources(schedule state field_reader layout memory_map model placement planes)
overspill_sources(comm comm agreement gloo_communicator gloo_context gloo_control gloo_heartbeats
                  peers world)
overspill_sources(runtime graph hazards meter operation task_graph)
overspill_sources(
  schedule schedule activation_schedule fetch_order gradient_schedule replicated_gradients ring
  schedule schedules sharded_gradients update_queue update_schedule weight_schedule)
overspill_sources(schedule calls checkpoint_access gradient_access passes state_access steps
                  whole_arrays)
overspill_sources(runtime runtime cost_model executor operation_runner router virtual_clock
                  watchdog)
overspill_sources(planning plan activations assumptions climb estimate explanations forecast placer
                  plan planner pools replay search)
overspill_sources(parsers files manifest plain_paths safetensors)
overspill_sources(checkpoint files block_reader block_ring block_writer)
overspill_sources(checkpoint checkpoint attachments checkpoint converted_moments counterparts
                  directory load migrations on_every_rank save stored_state)
overspill_sources(checkpoint weights export_weights open_weights)
overspill_sources(assembly trace diagnosis perfetto)
overspill_sources(comm devices devices)
overspill_sources(planning probe checks loads probe)
overspill_sources(assembly engine engine platform session)

# The static form, for the Python module and for projects that add this one as a subdirectory.
add_library(overspill INTERFACE)
add_library(overspill::overspill ALIAS overspill)
target_link_libraries(overspill INTERFACE overspill_engine)

if(OVERSPILL_WITH_CUDA)
  overspill_sources(comm comm nccl)
  overspill_sources(comm devices with_cuda)
  # The layers come before the runtime that they call.
  target_link_libraries(overspill INTERFACE $<LINK_ONLY:overspill_kernels>
                                            $<LINK_ONLY:overspill_offload> overspill_cuda_runtime)
else()
  overspill_sources(comm devices without_cuda)
  # A file, since the reason may quote a compiler's message with any characters in it.
  file(CONFIGURE OUTPUT why_no_cuda.inc CONTENT "R\"why(@OVERSPILL_WHY_NO_CUDA@)why\"\n" @ONLY)
  target_include_directories(overspill_engine PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
endif()
