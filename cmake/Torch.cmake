# Defines the target `libtorch`, from the folder TORCH_ROOT, from what the build backend has found
# (SHARDWRIGHT_TORCH), or else from the torch that Python imports.
#
# TorchConfig.cmake wants a CUDA toolkit whenever torch was built with CUDA. We compile no device
# code, so the headers and two libraries are enough.

if(TORCH_ROOT AND NOT SHARDWRIGHT_PYTHON)
  set(torch_places "${TORCH_ROOT}")
else()
  set(torch_places "${SHARDWRIGHT_TORCH}")
  if(NOT torch_places)
    find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)
    execute_process(COMMAND "${Python_EXECUTABLE}" "${CMAKE_CURRENT_LIST_DIR}/find_torch.py"
                    OUTPUT_VARIABLE torch_places COMMAND_ERROR_IS_FATAL ANY)
  endif()
  if(NOT torch_places)
    message(FATAL_ERROR "${Python_EXECUTABLE} has no torch")
  endif()
  list(POP_FRONT torch_places TORCH_VERSION)
endif()

find_path(torch_include ATen/ATen.h PATHS ${torch_places} PATH_SUFFIXES include NO_DEFAULT_PATH
          NO_CACHE REQUIRED)
foreach(name c10 torch_cpu)
  find_library(${name}_library ${name} PATHS ${torch_places} PATH_SUFFIXES lib NO_DEFAULT_PATH
               NO_CACHE REQUIRED)
endforeach()
set(torch_includes "${torch_include}" "${torch_include}/torch/csrc/api/include")
set(torch_libraries "${c10_library}" "${torch_cpu_library}")

add_library(libtorch INTERFACE)
target_include_directories(libtorch SYSTEM INTERFACE ${torch_includes})
target_link_libraries(libtorch INTERFACE ${torch_libraries})
