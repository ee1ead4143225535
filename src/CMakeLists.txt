add_library(overspill_engine STATIC)
set_target_properties(overspill_engine PROPERTIES UNITY_BUILD_MODE GROUP)
target_link_libraries(
  overspill_engine
  PUBLIC overspill_headers
  PRIVATE overspill_kernels overspill_offload system::gloo system::xxhash
          nlohmann_json::nlohmann_json)

# The sources of a group are compiled as one, which parses the large headers once.
function(overspill_sources group)
  target_sources(overspill_engine PRIVATE ${ARGN})
  set_source_files_properties(${ARGN} PROPERTIES UNITY_GROUP ${group})
endfunction()

overspill_sources(parsers config.cpp deepspeed.cpp json.cpp machine_file.cpp model.cpp size.cpp
                  checkpoint/manifest.cpp checkpoint/safetensors.cpp)
overspill_sources(
  checkpoint
  checkpoint/block_reader.cpp checkpoint/block_writer.cpp checkpoint/checkpoint.cpp
  checkpoint/conveyor.cpp checkpoint/directory.cpp checkpoint/export_weights.cpp checkpoint/load.cpp
  checkpoint/open_weights.cpp checkpoint/save.cpp checkpoint/stored_state.cpp
  checkpoint/together.cpp)
overspill_sources(comm comm/gloo_communicator.cpp comm/gloo_context.cpp comm/gloo_control.cpp
                  comm/gloo_heartbeats.cpp                  comm/world.cpp)
overspill_sources(
  schedule
  engine/agreement.cpp engine/fetch_order.cpp engine/field_reader.cpp engine/gradient_schedule.cpp
  engine/hazards.cpp engine/operation.cpp engine/passes.cpp engine/schedule.cpp
  engine/state_access.cpp engine/steps.cpp engine/update_schedule.cpp engine/weight_schedule.cpp)
overspill_sources(
  runtime
  engine/backends.cpp engine/peers.cpp engine/watchdog.cpp
  engine/engine.cpp engine/executor.cpp engine/performer.cpp engine/platform.cpp engine/session.cpp
  engine/task_graph.cpp trace/diagnosis.cpp trace/meter.cpp trace/perfetto.cpp)
overspill_sources(
  planning
  forecast/forecast.cpp forecast/replay.cpp forecast/virtual_clock.cpp plan/explanations.cpp plan/layout.cpp
  plan/memory_map.cpp plan/plan.cpp plan/planner.cpp probe/checks.cpp probe/loads.cpp
  probe/probe.cpp)

# The static form, for the Python module and for projects that add this one as a subdirectory.
add_library(overspill INTERFACE)
add_library(overspill::overspill ALIAS overspill)
target_link_libraries(overspill INTERFACE overspill_engine)

if(OVERSPILL_WITH_CUDA)
  overspill_sources(comm comm/nccl.cpp engine/with_cuda.cpp)
  target_include_directories(overspill_engine SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS}
                                                             ${NCCL_INCLUDE_DIR})
  # The layers come before the runtime that they call.
  target_link_libraries(overspill INTERFACE $<LINK_ONLY:overspill_kernels>
                                            $<LINK_ONLY:overspill_offload> overspill_cuda_runtime)
else()
  overspill_sources(comm engine/without_cuda.cpp)
endif()
