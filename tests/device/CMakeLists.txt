# The simulated accelerator. With the build folder on PYTHONPATH, torch loads it as a plug-in.
cmake_minimum_required(VERSION 3.25)
project(simulated_device LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_options(-O1 -Wall -Wextra -Wno-missing-field-initializers)

include(../../cmake/Torch.cmake)
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_library(torch_python_library torch_python PATHS ${torch_places} PATH_SUFFIXES lib
             NO_DEFAULT_PATH NO_CACHE REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS csrc/*.cpp)
Python_add_library(_simulator MODULE WITH_SOABI ${sources})
target_link_libraries(_simulator PRIVATE libtorch "${torch_python_library}")
set_target_properties(_simulator PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)

file(CREATE_LINK "${PROJECT_SOURCE_DIR}/simulated_device" "${PROJECT_BINARY_DIR}/simulated_device" SYMBOLIC)
set(metadata "${PROJECT_BINARY_DIR}/simulated_device-0.dist-info")
file(WRITE "${metadata}/METADATA" "Metadata-Version: 2.1\nName: simulated_device\nVersion: 0\n")
file(WRITE "${metadata}/entry_points.txt" "[torch.backends]\nsim = simulated_device:install\n")
