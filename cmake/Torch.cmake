# Defines the target `libtorch` from the torch that the build's Python imports.
#
# TorchConfig.cmake wants a CUDA toolkit whenever torch was built with CUDA. We compile no device
# code, so the headers and two libraries are enough.

execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import sys, torch; print(torch.__path__[0], sys.prefix, torch.__version__, sep=';', end='')"
  OUTPUT_VARIABLE torch_facts COMMAND_ERROR_IS_FATAL ANY)
list(GET torch_facts 0 torch_folder)
list(GET torch_facts 1 python_prefix)
list(GET torch_facts 2 TORCH_VERSION)

# Wheels keep everything in the package. conda-forge keeps it in the prefix.
find_path(torch_include ATen/ATen.h PATHS "${torch_folder}/include" "${python_prefix}/include"
          NO_DEFAULT_PATH NO_CACHE REQUIRED)
foreach(name c10 torch_cpu torch_python)
  find_library(${name}_library ${name} PATHS "${torch_folder}/lib" "${python_prefix}/lib"
               NO_DEFAULT_PATH NO_CACHE REQUIRED)
endforeach()

add_library(libtorch INTERFACE)
target_include_directories(libtorch SYSTEM INTERFACE "${torch_include}"
                                                     "${torch_include}/torch/csrc/api/include")
target_link_libraries(libtorch INTERFACE "${c10_library}" "${torch_cpu_library}")
