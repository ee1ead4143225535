# What `cmake --install` gives: one shared library, so that its users need no other headers.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

add_library(overspill_shared SHARED $<TARGET_OBJECTS:overspill_engine>)
set_target_properties(
  overspill_shared PROPERTIES OUTPUT_NAME overspill EXPORT_NAME overspill LINKER_LANGUAGE CXX
                              VERSION ${PROJECT_VERSION}
                              SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
target_link_libraries(overspill_shared PRIVATE overspill)
target_compile_features(overspill_shared INTERFACE cxx_std_20)
# The trainer's own CUDA runtime must not be confused with the static one in here.
target_link_options(overspill_shared PRIVATE LINKER:--exclude-libs,ALL)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/overspill)
install(TARGETS overspill_shared EXPORT overspill INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/overspill TYPE INCLUDE)
install(FILES LICENSE TYPE DOC)
install(EXPORT overspill NAMESPACE overspill:: FILE overspillConfig.cmake DESTINATION ${package_dir})
write_basic_package_version_file(overspillConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/overspillConfigVersion.cmake DESTINATION ${package_dir})
