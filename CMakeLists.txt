cmake_minimum_required(VERSION 3.25)
file(STRINGS pyproject.toml version_line REGEX "^version = ")
string(REGEX MATCH "[0-9.]+" version "${version_line}")
project(shardwright VERSION ${version} LANGUAGES CXX)

option(SHARDWRIGHT_PYTHON "Build the Python module" OFF)
option(SHARDWRIGHT_CPP "Build the C++ library and its CMake package" ON)
option(SHARDWRIGHT_TESTS "Build the core's tests, which need GoogleTest" OFF)
option(SHARDWRIGHT_UNITY "Compile several files as one, which is faster" ON)
option(SHARDWRIGHT_WERROR "Treat compiler warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE AND NOT SHARDWRIGHT_TESTS)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
# Rules such as "...??->..." only look like trigraphs, which C++20 does not have.
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers -Wno-trigraphs
                    $<$<BOOL:${SHARDWRIGHT_WERROR}>:-Werror>)

file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS csrc/shardwright/core/*.cpp)
add_library(shardwright_core STATIC ${core_sources})
target_include_directories(shardwright_core PUBLIC csrc)
set_target_properties(shardwright_core PROPERTIES UNITY_BUILD ${SHARDWRIGHT_UNITY} UNITY_BUILD_BATCH_SIZE 8)
find_package(Threads REQUIRED)
target_link_libraries(shardwright_core PUBLIC Threads::Threads)
set_source_files_properties(csrc/shardwright/core/transport/adding.cpp
                            csrc/shardwright/core/loss/exponentials.cpp
                            PROPERTIES COMPILE_OPTIONS "-O3;-fno-trapping-math"
                                       SKIP_UNITY_BUILD_INCLUSION ON)

if(SHARDWRIGHT_PYTHON OR SHARDWRIGHT_CPP)
  include(cmake/Torch.cmake)

  file(GLOB_RECURSE runtime_sources CONFIGURE_DEPENDS csrc/shardwright/runtime/*.cpp)
  add_library(shardwright_runtime STATIC ${runtime_sources})
  target_link_libraries(shardwright_runtime PUBLIC shardwright_core libtorch)
  target_precompile_headers(shardwright_runtime PRIVATE csrc/shardwright/runtime/precompiled.h)
  # Most of a file's compile time goes to torch's templates, which the files of a folder then share.
  set_target_properties(shardwright_runtime PROPERTIES UNITY_BUILD ${SHARDWRIGHT_UNITY}
                                                       UNITY_BUILD_MODE GROUP)
  foreach(source ${runtime_sources})
    string(REGEX REPLACE ".*/runtime/([^/]+)/.*" "\\1" folder "${source}")
    set_source_files_properties("${source}" PROPERTIES UNITY_GROUP "${folder}")
  endforeach()
endif()

if(SHARDWRIGHT_PYTHON)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
  find_library(torch_python_library torch_python PATHS ${torch_places} PATH_SUFFIXES lib
               NO_DEFAULT_PATH NO_CACHE REQUIRED)
  file(GLOB binding_sources CONFIGURE_DEPENDS csrc/shardwright/bindings/*.cpp)
  Python_add_library(_C MODULE WITH_SOABI ${binding_sources})
  target_link_libraries(_C PRIVATE shardwright_runtime "${torch_python_library}")
  set_target_properties(_C PROPERTIES UNITY_BUILD ${SHARDWRIGHT_UNITY} UNITY_BUILD_BATCH_SIZE 5)
  # Apart from the module, which may not even load under another torch.
  file(CONFIGURE OUTPUT _built_with.py CONTENT "TORCH = \"${TORCH_VERSION}\"\n")
  install(TARGETS _C LIBRARY DESTINATION shardwright)
  install(FILES "${PROJECT_BINARY_DIR}/_built_with.py" DESTINATION shardwright)
endif()

if(SHARDWRIGHT_CPP)
  include(cmake/CppLibrary.cmake)
endif()

if(SHARDWRIGHT_TESTS)
  include(FetchContent)
  set(INSTALL_GTEST OFF)
  # An installed GoogleTest is used if there is one.
  FetchContent_Declare(googletest SYSTEM GIT_REPOSITORY https://github.com/google/googletest.git
                       GIT_TAG v1.15.2 GIT_SHALLOW ON FIND_PACKAGE_ARGS NAMES GTest)
  FetchContent_MakeAvailable(googletest)
  file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS tests/core/*.cpp)
  add_executable(core_tests ${test_sources})
  target_link_libraries(core_tests PRIVATE shardwright_core GTest::gtest_main)
  set_target_properties(core_tests PROPERTIES UNITY_BUILD ${SHARDWRIGHT_UNITY} UNITY_BUILD_BATCH_SIZE 4)

  # The transport's tests once more, under ThreadSanitizer.
  file(GLOB transport_sources CONFIGURE_DEPENDS csrc/shardwright/core/transport/*.cpp
       tests/core/transport/*.cpp)
  add_executable(thread_tests ${transport_sources})
  target_include_directories(thread_tests PRIVATE csrc)
  target_link_libraries(thread_tests PRIVATE GTest::gtest_main)
  target_compile_options(thread_tests PRIVATE -fsanitize=thread)
  target_link_options(thread_tests PRIVATE -fsanitize=thread)
  set_target_properties(thread_tests PROPERTIES UNITY_BUILD ${SHARDWRIGHT_UNITY})
endif()
