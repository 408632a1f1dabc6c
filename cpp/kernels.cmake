# The table of kernel instantiations. Each is a translation unit of its own, and registers itself.
set(dtypes half_t bfloat16_t)
# The head sizes of K and V, and in Hopper's forward the rows of a tile.
set(head_sizes 64_64 128_128 192_128 192_192 256_256)
set(forward_sm80_shapes ${head_sizes})
set(backward_sm80_shapes ${head_sizes})
set(forward_sm90_shapes 64_64_192 64_64_128 128_128_128 192_128_128 192_192_128 256_256_128)
set(backward_sm90_shapes ${head_sizes})

# A regular expression that picks instantiations by name, for quick builds.
set(filter "$ENV{ATOMATTN_KERNELS}")

find_program(CMAKE_CUDA_COMPILER NAMES $ENV{CUDACXX} nvcc HINTS ENV CUDA_HOME PATHS /usr/local/cuda
             PATH_SUFFIXES bin)
if(NOT CMAKE_CUDA_COMPILER)
  # NVIDIA's Python packages, which build_backend.py asks for in this case.
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
            "import importlib.metadata as m; print(m.distribution('nvidia-cuda-nvcc').locate_file('nvidia/cu13'))"
    OUTPUT_VARIABLE toolkit OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  if(NOT toolkit)
    message(FATAL_ERROR "The kernels need nvcc, which was not found. Put it on PATH, set CUDA_HOME, build with "
                        "isolation so that it is downloaded, or build without kernels by setting ATOMATTN_ARCHS=none.")
  endif()
  set(CMAKE_CUDA_COMPILER ${toolkit}/bin/nvcc CACHE FILEPATH "" FORCE)
  # The packages have no links: neither lib64, where nvcc looks, nor libcudart.so, which CMake looks for.
  set(ENV{LIBRARY_PATH} "${toolkit}/lib:$ENV{LIBRARY_PATH}")
  set(CUDA_CUDART ${toolkit}/lib/libcudart.so.13 CACHE FILEPATH "")
endif()
enable_language(CUDA)
find_package(CUDAToolkit REQUIRED)

execute_process(
  COMMAND ${Python_EXECUTABLE} -c "import importlib.util as u; print(u.find_spec('cutlass_library').origin)"
  OUTPUT_VARIABLE cutlass_init OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
cmake_path(REPLACE_FILENAME cutlass_init source/include OUTPUT_VARIABLE cutlass_include)

function(add_kernels target cuda_architectures)
  add_library(${target} OBJECT ${ARGN})
  set_target_properties(${target} PROPERTIES CUDA_ARCHITECTURES "${cuda_architectures}" POSITION_INDEPENDENT_CODE ON
                                             CUDA_VISIBILITY_PRESET hidden)
  target_include_directories(${target} PRIVATE include cpp)
  target_include_directories(${target} SYSTEM PRIVATE ${cutlass_include})
  target_compile_definitions(${target} PRIVATE NDEBUG)
  target_compile_options(${target} PRIVATE --expt-relaxed-constexpr -Xptxas=--warn-on-spills)
  target_link_libraries(_C PRIVATE ${target})
endfunction()

function(add_attention_kernels arch cuda_architectures)
  foreach(pass forward backward)
    foreach(dtype ${dtypes})
      foreach(sizes ${${pass}_sm${arch}_shapes})
        set(name ${pass}_sm${arch}_${dtype}_${sizes})
        if(name MATCHES "${filter}")
          string(REGEX MATCH "^[0-9]+" head_dim ${sizes})
          string(REPLACE "_" ", " arguments ${sizes})
          configure_file(cpp/instance.cu.in ${name}.cu @ONLY)
          list(APPEND sources ${CMAKE_CURRENT_BINARY_DIR}/${name}.cu)
        endif()
      endforeach()
    endforeach()
  endforeach()
  if(sources)
    add_kernels(attention_sm${arch} "${cuda_architectures}" ${sources})
  endif()
endfunction()

# sm86 and sm89 run sm80's machine code, and GPUs after Hopper its PTX.
set(cuda_architectures_80 80-real 80-virtual)
set(cuda_architectures_90 90a-real)
foreach(arch ${ATOMATTN_ARCHS})
  add_attention_kernels(${arch} "${cuda_architectures_${arch}}")
  list(APPEND every_architecture ${cuda_architectures_${arch}})
endforeach()
add_kernels(portable_kernels "${every_architecture}" cpp/planner.cu cpp/mask.cu cpp/ops.cu)
set_source_files_properties(cpp/planner.cu PROPERTIES COMPILE_OPTIONS --use_fast_math)

list(JOIN ATOMATTN_ARCHS "," arch_list)
target_compile_definitions(_C PRIVATE "ATOMATTN_ARCHS=${arch_list}")
target_link_libraries(_C PRIVATE CUDA::cudart_static)
# The module only links the kernels, which carry their own architectures.
set_target_properties(_C PROPERTIES CUDA_ARCHITECTURES OFF)
