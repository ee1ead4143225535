add_library(
  overspill_engine STATIC
  config.cpp
  model.cpp
  size.cpp
  checkpoint/export_weights.cpp
  checkpoint/open_weights.cpp
  checkpoint/safetensors.cpp
  comm/gloo_communicator.cpp
  comm/gloo_context.cpp
  comm/gloo_control.cpp
  comm/world.cpp
  engine/agreement.cpp
  engine/engine.cpp
  engine/executor.cpp
  engine/fetch_order.cpp
  engine/gradient_schedule.cpp
  engine/hazards.cpp
  engine/operation.cpp
  engine/passes.cpp
  engine/performer.cpp
  engine/platform.cpp
  engine/schedule.cpp
  engine/session.cpp
  engine/state_access.cpp
  engine/steps.cpp
  engine/task_graph.cpp
  engine/update_schedule.cpp
  engine/weight_schedule.cpp
  plan/layout.cpp
  plan/memory_map.cpp
  plan/plan.cpp
  plan/planner.cpp
  probe/loads.cpp)
target_link_libraries(
  overspill_engine
  PUBLIC overspill_headers
  PRIVATE overspill_kernels overspill_offload system::gloo nlohmann_json::nlohmann_json)

# What users link.
add_library(overspill INTERFACE)
add_library(overspill::overspill ALIAS overspill)
target_link_libraries(overspill INTERFACE overspill_engine)

if(OVERSPILL_WITH_CUDA)
  target_sources(overspill_engine PRIVATE comm/nccl.cpp engine/with_cuda.cpp)
  target_include_directories(overspill_engine SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS}
                                                             ${NCCL_INCLUDE_DIR})
  # The layers come before the runtime that they call.
  target_link_libraries(overspill INTERFACE $<LINK_ONLY:overspill_kernels>
                                            $<LINK_ONLY:overspill_offload> overspill_cuda_runtime)
else()
  target_sources(overspill_engine PRIVATE engine/without_cuda.cpp)
endif()
