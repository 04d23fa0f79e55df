# The shared library, its header and the CMake package: the install component `cpp`.

include(CMakePackageConfigHelpers)

# The Python package does not carry it.
if(SKBUILD)
  set(only_on_request EXCLUDE_FROM_ALL)
endif()

file(GLOB api_sources CONFIGURE_DEPENDS csrc/shardwright/api/*.cpp)
add_library(shardwright SHARED ${only_on_request} ${api_sources})
target_link_libraries(shardwright PRIVATE shardwright_runtime)
target_include_directories(shardwright SYSTEM PRIVATE csrc/shardwright/api/declarations)
target_link_options(shardwright PRIVATE LINKER:--no-undefined)
get_filename_component(torch_library_folder "${c10_library}" DIRECTORY)
set_target_properties(shardwright PROPERTIES UNITY_BUILD ${SHARDWRIGHT_UNITY} UNITY_BUILD_BATCH_SIZE 5
                                             INSTALL_RPATH "${torch_library_folder}")

configure_package_config_file(cmake/shardwrightConfig.cmake.in shardwrightConfig.cmake
                              INSTALL_DESTINATION lib/cmake/shardwright)
write_basic_package_version_file(shardwrightConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(TARGETS shardwright LIBRARY DESTINATION lib COMPONENT cpp ${only_on_request})
install(FILES csrc/shardwright/shardwright.h DESTINATION include/shardwright COMPONENT cpp
        ${only_on_request})
install(FILES "${PROJECT_BINARY_DIR}/shardwrightConfig.cmake"
              "${PROJECT_BINARY_DIR}/shardwrightConfigVersion.cmake"
        DESTINATION lib/cmake/shardwright COMPONENT cpp ${only_on_request})
